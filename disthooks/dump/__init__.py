"""Dump folders: writing them, and the commands that read them."""
