"""Names, lists and deletes the files that hold packs. Anything with another name or type is left alone."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kvconnector_files.errors import GONE, ignoring
from kvconnector_files.store import names_in, opened

# The folder of a namespace, that of a scope in it, and one of 256 in that, which keep each folder small.
_FOLDERS = (r"kvp[0-9]+-[0-9a-f]{32}", r"[0-9a-f]{32}-[0-9]+", r"[0-9a-f]{2}")
_KEY = re.compile("[0-9a-f]{64}")
_PAGE = 4096

NAME = re.compile(f"{_FOLDERS[0]}/{_FOLDERS[1]}/{_KEY.pattern}")


def room_for(size: int) -> int:
    """Return what a file of `size` bytes counts toward the limit."""
    return -(-size // _PAGE) * _PAGE


def path_of(name: str) -> str:
    folder, _, key = name.rpartition("/")
    return f"{folder}/{key[:2]}/{key}"


def key_of(name: str) -> bytes:
    return bytes.fromhex(name.rpartition("/")[2])


def status(root: int, name: str) -> os.stat_result | None:
    with ignoring(*GONE):
        return os.stat(path_of(name), dir_fd=root, follow_symlinks=False)
    return None


def folders_in(root: int, folder: str, gone: tuple[int, ...] = GONE) -> list[str]:
    """Return the paths of the store's own folders in `folder`. Each ends in a slash, as `folder` does unless empty."""
    with ignoring(*gone), descended(root, folder) as parent:
        pattern = _FOLDERS[folder.count("/")]
        return [f"{folder}{name}/" for name in names_in(parent, ".", gone) if re.fullmatch(pattern, name)]
    return []


def packs_in(root: int, folder: str, gone: tuple[int, ...] = GONE) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the name and status of each pack in one of the deepest folders."""
    with ignoring(*gone), descended(root, folder) as parent:
        for key in names_in(parent, ".", gone):
            if _KEY.fullmatch(key) and key[:2] == folder[-3:-1]:
                with ignoring(*gone):
                    if stat.S_ISREG((seen := os.stat(key, dir_fd=parent, follow_symlinks=False)).st_mode):
                        yield folder[:-3] + key, seen


def delete(root: int, name: str, unless_changed_from: int | None = None) -> int:
    """Delete a pack and return the room that it took, or 0 if it is gone or has another modification time."""
    folder, _, key = path_of(name).rpartition("/")
    with ignoring(*GONE), descended(root, folder) as parent:
        seen = os.stat(key, dir_fd=parent, follow_symlinks=False)
        if stat.S_ISREG(seen.st_mode) and unless_changed_from in (None, seen.st_mtime_ns):
            os.unlink(key, dir_fd=parent)
            return room_for(seen.st_size)
    return 0


def delete_if_empty(root: int, folder: str) -> None:
    """Delete a folder if it is empty, and then those above it that are."""
    with suppress(OSError):
        while folder:
            folder, _, last = folder.rstrip("/").rpartition("/")
            with descended(root, folder) as parent:
                os.rmdir(last, dir_fd=parent)


@contextmanager
def descended(root: int, folder: str) -> Iterator[int]:
    """Open `folder` one level at a time, so that no link on the way is followed."""
    with ExitStack() as stack:
        for name in filter(None, folder.split("/")):
            root = stack.enter_context(opened(root, name))
        yield root
