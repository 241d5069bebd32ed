"""Choosing a window for each head of a video model, and keeping the choice in a file."""
