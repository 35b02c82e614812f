"""Proves that ranks run the same collectives, and explains why when they do not."""
