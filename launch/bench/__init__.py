"""The benchmark: `python -m bench` in this folder's parent, or `make bench`."""
