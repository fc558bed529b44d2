"""Defines the stored format of key-value backends: an object's name, and the trailer after the block's bytes."""

import re
import struct

from kvconnector.backend import checksum as checksum_under_key
from kvconnector.keys import encoding

# The version is in every name, so releases with different formats share a store without reading each other's objects.
_VERSION = 1
_MAGIC = b"KVC%d" % _VERSION
_TRAILER = struct.Struct("<4sIQ")  # after the block, which thus stays aligned: magic, checksum, block bytes
_KEY = re.compile("[0-9a-f]{64}")

TRAILER_BYTES = _TRAILER.size


def name_prefix(namespace: str, purpose: str = "namespace") -> str:
    """Return the prefix of a namespace's names. It holds a digest, so it is safe in any path or pattern."""
    return f"kvc{_VERSION}-{encoding.digest(purpose, name=namespace)[:16].hex()}-"


def is_block_name(name: str, prefix: str) -> bool:
    """Say whether `name` is `prefix` followed by a key."""
    return name.startswith(prefix) and _KEY.fullmatch(name, len(prefix)) is not None


def key_of(name: str) -> bytes:
    return bytes.fromhex(name[-64:])


def is_intact(name: str, value: memoryview) -> bool:
    """Say whether an object's trailer is undamaged, and has the checksum of its bytes under the key in its name."""
    return checksum_of(value) == checksum_under_key(key_of(name), value[:-TRAILER_BYTES])


def seal(value: memoryview, checksum: int) -> None:
    """Write the trailer at the end of `value`."""
    block_bytes = len(value) - TRAILER_BYTES
    _TRAILER.pack_into(value, block_bytes, _MAGIC, checksum, block_bytes)


def checksum_of(value: memoryview) -> int | None:
    """Return the checksum in the trailer, or None where that is damaged."""
    block_bytes = len(value) - TRAILER_BYTES
    magic, checksum, size = _TRAILER.unpack_from(value, block_bytes)
    return checksum if (magic, size) == (_MAGIC, block_bytes) else None
