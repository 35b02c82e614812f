"""Reads dump folders, and reports on them. Nothing here imports torch."""
