"""The `local` backend: a DRAM tier and a disk tier that all of a user's processes share, with no daemon."""
