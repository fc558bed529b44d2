"""The DRAM tier: a memory-mapped file that all of a user's processes share."""
