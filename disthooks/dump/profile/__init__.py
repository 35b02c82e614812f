"""Reads the profile of a run, and says where its time went."""
