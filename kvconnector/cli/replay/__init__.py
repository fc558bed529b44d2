"""Replays a trace of requests against the eviction policies, to predict the hit rate for an amount of memory."""
