"""Sorts a file system's errors into misses, a full store, outages, and what the user must change."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvconnector import ConfigError

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # the last two: a link, which is never followed
GONE = (*ABSENT, errno.ESTALE)  # good enough for a miss, but a scan that trusted it could count too little
TAKEN = (errno.EEXIST, errno.ENOTEMPTY)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


@contextmanager
def translated(volume: Path) -> Iterator[None]:
    """Turn the errors of work in `volume` into those that the core tells apart."""
    try:
        yield
    except OSError as error:
        if error.errno in (None, errno.EEXIST, errno.EFBIG, *NO_ROOM):
            raise
        if error.errno in GONE:
            raise FileNotFoundError(errno.ENOENT, error.strerror, str(volume)) from error
        if error.errno in DENIED:
            raise unusable(volume, str(error.strerror)) from error
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        raise kind(f"the file system of {str(volume)!r} failed ({error.strerror})") from error


def unusable(volume: Path, reason: str) -> ConfigError:
    return ConfigError(
        f"KVC_FILES_DIR names {str(volume)!r}, which cannot be written to ({reason}): "
        "name a folder that is mounted writable, and in which this user may make files"
    )
