"""The graph surgery behind `PassContext`."""
