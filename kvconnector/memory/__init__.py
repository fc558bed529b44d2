"""Copies blocks to and from an engine's KV cache, and computes their checksums in the same pass."""
