"""Keeps the process alive when a file that SQLite has mapped is truncated. This needs the C kernel.

Between `raise_shield` and `lower_shield`, a thread reads zeros from a mapped page that no longer exists, instead of
dying of SIGBUS. Both return how many pages the thread has lost so far. The zeros are private to this process, so after
a loss the mapping is no longer shared and must not be used again.
"""

try:
    from kvconnector.memory._kernel import lower_shield, raise_shield
except ImportError:
    lower_shield = raise_shield = int

__all__ = ["lower_shield", "raise_shield"]
