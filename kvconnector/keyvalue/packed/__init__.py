"""The base class for slow stores, which keeps runs of blocks in large objects called packs."""
