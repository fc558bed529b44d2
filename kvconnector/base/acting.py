"""Lets root work on a user's files with that user's rights, so that a link among them leads nowhere new."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CAPABILITIES_V3 = 0x20080522
_READ_AND_SEARCH = 1 << 2


@contextmanager
def acting_as(user: int, group: int) -> Iterator[None]:
    """Make this thread create and write files as `user` and `group`. It may still read, and pass, all that root may."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    try:
        libc.setfsgid(group)
        libc.setfsuid(user)
        if libc.setfsuid(-1) & 0xFFFFFFFF != user:  # it has no other way to report a failure
            raise PermissionError(f"root lacks the capability to act as user {user}: run the command as that user")
        libc.capget(header, sets)
        sets[0] |= sets[1] & _READ_AND_SEARCH  # the effective set, and the permitted one
        libc.capset(header, sets)
        yield
    finally:
        libc.setfsuid(os.geteuid())
        libc.setfsgid(os.getegid())
