"""Memory pages: rounding a size up to them, and mapping new ones."""

import mmap
from contextlib import suppress

PAGE = 4096  # part of the stored format, so not the machine's own page size


def whole_pages(size: int) -> int:
    """Round a number of bytes up to whole pages. This is the space that a block takes in the `local` backend."""
    return -(-size // PAGE) * PAGE


def map_private(size: int) -> mmap.mmap:
    """Return new private memory that suits direct reads."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # huge pages make a direct read fewer, larger requests
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
