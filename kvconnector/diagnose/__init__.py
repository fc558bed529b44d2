"""Finds out what is stored and why a prompt misses. The commands print the results."""
