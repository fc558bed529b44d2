"""Defines how an object that is too large for one value is stored: as parts, and a manifest that is written last."""

import re
import zlib
from dataclasses import dataclass

LARGEST_VALUE = 3_900_000
"""A command that carries this stays under 4 MB."""

TRAILER_BYTES = 16

_PART_BYTES = (2 << 20) - 64  # with the server's own header it fills one of jemalloc's size classes
_KEY_DIGITS = 64
_MANIFEST = re.compile(rb"([1-9][0-9]{6,9}) ([0-9a-f]{8})")
_MANIFEST_NAME = re.compile(r"(.*)\{([0-9a-f]{64})\}")


@dataclass(frozen=True)
class Manifest:
    """An object's size, and the version that is in the names of its parts.

    Two engines may compute slightly different bytes for one block. The version keeps their parts from being mixed.
    """

    size: int
    version: str

    @classmethod
    def of(cls, value: memoryview) -> "Manifest":
        return cls(len(value), f"{zlib.crc32(value[-TRAILER_BYTES:]):08x}")  # the trailer has the block's checksum

    @classmethod
    def parse(cls, reply: object) -> "Manifest | None":
        """Return the manifest in a reply, or None if it is missing or damaged."""
        match = _MANIFEST.fullmatch(reply) if isinstance(reply, bytes) else None
        return cls(int(match[1]), match[2].decode()) if match else None

    def text(self) -> str:
        return f"{self.size} {self.version}"

    def part_names(self, name: str) -> list[str]:
        return [f"{manifest_name(name)}-{self.version}-{number}" for number in range(len(spans(self.size)))]


def manifest_name(name: str) -> str:
    """Return an object's name with its key in braces, which put the manifest and every part in one slot."""
    return f"{name[:-_KEY_DIGITS]}{{{name[-_KEY_DIGITS:]}}}"


def object_name(stored: str) -> str | None:
    """Return the object's name for the name of a whole value or of a manifest, and None for that of a part."""
    if match := _MANIFEST_NAME.fullmatch(stored):
        return match[1] + match[2]
    return None if "{" in stored else stored


def spans(size: int) -> list[slice]:
    """Return where each part lies in an object of `size` bytes."""
    return [slice(first, min(size, first + _PART_BYTES)) for first in range(0, size, _PART_BYTES)]
