"""Tells an index that is damaged, and has to be replaced, from a fault that may pass or is one process's own."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

FROM_SQLITE = (sqlite3.DatabaseError, UnicodeError, json.JSONDecodeError)
BUSY = ("locked", "locking protocol", "busy")
_NOT_DAMAGE = (*BUSY, "unable to open", "readonly", "out of memory", "interrupted", "I/O error", "permission denied")
_LITTLE_SPACE = 1 << 20


class Damaged(OSError):
    """The store's index or files cannot be trusted, so it has to be replaced."""


def translated(error: BaseException, path: Path) -> OSError:
    """Return `Damaged` or a plain `OSError` for one of `FROM_SQLITE` that the index at `path` raised."""
    text, name = str(error), getattr(error, "sqlite_errorname", None)  # Python has the name from 3.11 on
    # Space may have been freed since the error, so its name is the surer sign.
    is_full = "is full" in text or name == "SQLITE_IOERR_SHMSIZE"
    if is_full or ("I/O error" in text and shutil.disk_usage(path.parent).free < _LITTLE_SPACE):
        return OSError(errno.ENOSPC, f"no space is left for the index in {str(path.parent)!r}")
    if "readonly" in text and os.access(path, os.W_OK):
        return Damaged(f"the index's header is damaged: {text}")
    if "I/O error" in text and (name == "SQLITE_IOERR_SHORT_READ" if name else _has_a_short_log(path)):
        return Damaged("the index's log was cut")
    if any(word in text for word in _NOT_DAMAGE):
        return OSError(f"the index {str(path)!r} cannot be used now: {text}")
    return Damaged(f"the index is damaged: {text}")


def _has_a_short_log(path: Path) -> bool:
    """Say whether SQLite fails to read the index although this process can read all of its log."""
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", 0, uri=True)) as index:
        Path(f"{path}-wal").read_bytes()
        try:
            return bool(index.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)])
        except sqlite3.DatabaseError as error:
            return "I/O error" in str(error) or "malformed" in str(error)
    return False
