"""Runs each call across the configured backends, on background threads and within its timeout."""
