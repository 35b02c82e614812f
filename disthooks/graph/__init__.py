"""The graph surgery that passes share."""
