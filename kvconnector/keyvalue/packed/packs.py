"""Defines the stored format of packs: their names, their headers, and the sections into which a chain is cut."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvconnector.backend import checksum
from kvconnector.keys import encoding

# The version is in every name, so releases with different formats share a store without reading each other's objects.
_VERSION = 1
_MAGIC = b"KVP%d" % _VERSION
# The magic, a checksum of the rest of the header, the entries, the description's bytes, and the salt's digest.
_START = struct.Struct("<4sIII9p")
_UNCHECKED = 8
_ENTRY = np.dtype([("key", "V32"), ("checksum", "<u4"), ("is_stored", "u1"), ("born", "<i8")])
_ALIGNMENT = 64
_SECTION_BYTES, _MOST_ENTRIES = 16 << 20, 2048
_MOST_DESCRIBED = 4 << 20
_SCOPE_FOLDER = re.compile(r"[0-9a-f]{32}-([1-9][0-9]{0,9})/")
_KEY = re.compile("[0-9a-f]{64}")


class Damaged(Exception):
    """An object is not the pack that its name says."""


def section_blocks(block_bytes: int) -> int:
    """Return how many blocks a section has: the least power of two that fills 16 MiB, up to 2,048."""
    return min(_MOST_ENTRIES, 1 << ((_SECTION_BYTES - 1) // block_bytes).bit_length())


def namespace_folder(namespace: str, purpose: str = "namespace") -> str:
    """Return the folder of a namespace's packs. It holds a digest, so it is safe in any path or URL."""
    return f"kvp{_VERSION}-{encoding.digest(purpose, name=namespace)[:16].hex()}/"


def scope_folder(namespace: str, scope: bytes, block_bytes: int) -> str:
    return f"{namespace_folder(namespace)}{scope[:16].hex()}-{block_bytes}/"


def block_bytes_of(folder: str) -> int | None:
    """Return the size of the blocks in a scope's folder, or None for any other folder."""
    match = _SCOPE_FOLDER.fullmatch(folder.partition("/")[2])
    return int(match[1]) if match else None


def key_of(name: str, folder: str) -> bytes | None:
    """Return the key of the first entry of the pack called `name`, or None if that is no pack of `folder`."""
    return bytes.fromhex(name[len(folder) :]) if name.startswith(folder) and _KEY.fullmatch(name, len(folder)) else None


def header_bytes(entries: int = _MOST_ENTRIES) -> int:
    return -(-(_START.size + entries * _ENTRY.itemsize) // _ALIGNMENT) * _ALIGNMENT


def compress(description: str) -> bytes:
    return zlib.compress(description.encode())


def decompress(described: bytes) -> str:
    """Return the description that `compress` was given. Raises `ValueError` for any other bytes."""
    try:
        return zlib.decompressobj().decompress(described, _MOST_DESCRIBED).decode()
    except zlib.error as error:
        raise ValueError(f"the description is damaged ({error})") from None


@dataclass(frozen=True)
class Header:
    """Lists a pack's entries: consecutive keys of one chain, each with its block's checksum, or None for a hole.

    The stored blocks follow the header end to end, and the scope's compressed description follows them.
    """

    keys: Sequence[bytes]
    checksums: Sequence[int | None]
    described_bytes: int
    born: Sequence[int]  # when each block was computed, by `clock.now`
    salt_digest: bytes

    @property
    def size(self) -> int:
        return header_bytes(len(self.keys))

    @property
    def stored(self) -> list[int]:
        """The numbers of the entries that have a block."""
        return [entry for entry, each in enumerate(self.checksums) if each is not None]

    def to_bytes(self) -> bytes:
        entries = zip(self.keys, self.checksums, self.born, strict=True)
        rows = [(key, each or 0, each is not None, born) for key, each, born in entries]
        data = (
            _START.pack(_MAGIC, 0, len(rows), self.described_bytes, self.salt_digest) + np.array(rows, _ENTRY).tobytes()
        )
        rest = data.ljust(self.size, b"\0")[_UNCHECKED:]
        return _MAGIC + checksum(self.keys[0], rest).to_bytes(4, "little") + rest


class Reader:
    """Reads one pack from its start to its end. Raises `Damaged` unless it begins with a sound header for `key`."""

    def __init__(self, stream: io.RawIOBase, key: bytes, block_bytes: int) -> None:
        self._stream, self._block_bytes, self._position = stream, block_bytes, 0
        fill(stream, memoryview(start := bytearray(_START.size)))
        magic, expected, count, described_bytes, salt_digest = _START.unpack(start)
        if magic != _MAGIC or not 0 < count <= _MOST_ENTRIES:
            raise Damaged
        fill(stream, memoryview(rest := bytearray(header_bytes(count) - _START.size)))
        entries = np.frombuffer(rest, _ENTRY, count).tolist()
        if checksum(key, bytes(start[_UNCHECKED:] + rest)) != expected or entries[0][0] != key:
            raise Damaged
        checksums = [each if is_stored else None for _, each, is_stored, _ in entries]
        keys, born = [entry[0] for entry in entries], [entry[3] for entry in entries]
        self.header = Header(keys, checksums, described_bytes, born, salt_digest)

    def read(self, first: int, buffer: memoryview) -> int:
        """Fill `buffer` with the stored blocks from number `first` on, and return how many were there in full.

        Holes are not counted, and `first` may not lie before the end of the last read.
        """
        if (skipped := first * self._block_bytes - self._position) and self._stream.seekable():
            self._stream.seek(skipped, io.SEEK_CUR)
        else:
            for at in range(0, skipped, len(buffer)):
                fill(self._stream, buffer[: skipped - at])
        self._position += skipped + len(buffer)
        return fill(self._stream, buffer) // self._block_bytes


def fill(stream: io.RawIOBase, buffer: memoryview) -> int:
    """Read into `buffer` until it is full or the stream ends, and return how many bytes that were."""
    filled = 0
    while filled < len(buffer) and (count := stream.readinto(buffer[filled:])):
        filled += count
    return filled
