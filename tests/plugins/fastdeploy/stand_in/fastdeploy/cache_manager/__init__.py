"""The part of the stand-in that moves KV."""
