"""The Gluon pipeline for Hopper GPUs."""
