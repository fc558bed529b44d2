"""Moves blocks between engine memory and contiguous objects, checksumming them in the same pass."""
