"""Joining a job, and the state that lasts as long as its process group does."""
