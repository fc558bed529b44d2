"""Destroys the bytes in parts of a file, without changing its size."""

import ctypes
import errno
import os
from collections.abc import Iterable, Sequence

_KEEP_SIZE_AND_PUNCH_HOLE = 3
_ZEROS = bytes(1 << 20)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def punch(descriptor: int, extents: Iterable[Sequence[int]]) -> bool:
    """Give each `(offset, size)` back to the file system. If it cannot take them, write zeros and return False."""
    is_freed = True
    for offset, size in extents:
        while size > 0 and _libc.fallocate(descriptor, _KEEP_SIZE_AND_PUNCH_HOLE, offset, size):
            if (code := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS):
                zero(descriptor, [(offset, size)])
                is_freed = False
                break
            if code != errno.EINTR:
                raise OSError(code, os.strerror(code))
    return is_freed


def zero(descriptor: int, extents: Iterable[Sequence[int]]) -> None:
    """Overwrite each `(offset, size)`, as far as it lies in the file."""
    length = os.fstat(descriptor).st_size
    for offset, size in extents:
        end = min(offset + size, length)
        while offset < end:
            offset += os.pwrite(descriptor, memoryview(_ZEROS)[: end - offset], offset)
