"""Attention for many queries, forward and backward, on any pattern of keys."""
