"""The sizes of the blocks in which the core keeps its own records, beside an engine's blocks in any backend.

They are part of the stored format. The commands leave objects of these sizes out of their counts.
"""

CLAIM_BYTES = 64
CATALOG_BYTES = 1021  # odd, so that no block made of an equally large K and V has this size
