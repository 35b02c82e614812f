"""Follows the collectives through the passes, and writes the resulting plan into the graph."""
