"""Provides staging memory that the process running Mooncake's client can map."""

import ctypes
import itertools
import mmap
import os
import weakref
from contextlib import suppress

_MFD_CLOEXEC = 1
_serials = itertools.count()


class SharedStaging(mmap.mmap):
    """A memfd, which is not limited by the size of /dev/shm and leaves nothing behind after kill -9."""

    descriptor: int
    serial: int

    @classmethod
    def of_size(cls, size: int) -> "SharedStaging":
        # Not os.memfd_create, which Pythons built against an old glibc lack.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvconnector-staging", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), f"no staging memory: {os.strerror(ctypes.get_errno())}")
        try:
            os.ftruncate(descriptor, size)
            staging = cls(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        staging.descriptor, staging.serial = descriptor, next(_serials)
        # Not at exit, when a connector's own exit hook may still be finishing saves.
        weakref.finalize(staging, os.close, descriptor).atexit = False
        return staging

    def discard(self) -> None:
        """Release the pages. They read as zeros from then on, in every process."""
        with suppress(OSError):  # locked pages cannot be released
            self.madvise(mmap.MADV_REMOVE)

    def offset_of(self, view: memoryview) -> int:
        """Return where a view of this memory begins."""
        return ctypes.addressof(ctypes.c_char.from_buffer(view)) - ctypes.addressof(ctypes.c_char.from_buffer(self))
