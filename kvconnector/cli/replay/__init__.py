"""Replays a trace of requests against the eviction policies, to say what a given memory would hit."""
