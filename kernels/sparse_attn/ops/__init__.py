"""The public calls: their signatures, their checks and their operators."""
