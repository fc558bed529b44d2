"""The embedded store: DRAM and disk, shared by a user's processes, with no daemon."""
