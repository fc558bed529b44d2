"""Stores the least recently used packs that a scan found, oldest first, so that every host can evict without one.

A pack that is not on the list, or whose time has changed since, was used later than all that are on it.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from kvconnector_files import packs
from kvconnector_files.errors import GONE, ignoring
from kvconnector_files.store import Store, names_in

_FILE = re.compile("oldest-[0-9]+")
_LINE = re.compile(rf"(-?[0-9]{{1,30}}) ({packs.NAME.pattern})\n".encode())
_READ_BYTES = 32 << 10


class Entry(NamedTuple):
    used_at: int  # the file's modification time, in nanoseconds
    name: str


def write(store: Store, root: int, scan: int, entries: Iterable[Entry]) -> None:
    with open(store.create_file(root, file_of(scan)), "wb") as file:
        file.writelines(f"{used_at} {name}\n".encode() for used_at, name in entries)


def read(root: int, scan: int, cursor: int) -> list[tuple[Entry, int]]:
    """Return some entries from `cursor` on, each with the cursor after it. Returns none at the end of the list."""
    with ignoring(*GONE), open(os.open(file_of(scan), os.O_RDONLY, dir_fd=root), "rb", buffering=0) as file:
        lines = _LINE.finditer(os.pread(file.fileno(), _READ_BYTES, cursor))
        return [(Entry(int(line[1]), line[2].decode()), cursor + line.end()) for line in lines]
    return []


def file_of(scan: int) -> str:
    return f"oldest-{scan}"


def files(root: int) -> list[str]:
    return list(filter(_FILE.fullmatch, names_in(root, ".")))


def delete(root: int, names: Iterable[str]) -> None:
    for name in names:
        with ignoring(*GONE):
            os.unlink(name, dir_fd=root)
