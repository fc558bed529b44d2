"""Encodes the fields that go into a digest. This is part of the stored format, so it never changes."""

import hashlib
import json
import struct
from typing import Any

Value = bytes | str | int | None


def header(tag: str, kind: bytes, length: int) -> bytes:
    """Return what precedes a field's content: its tag, its type and its length."""
    return bytes([len(tag)]) + tag.encode("ascii") + kind + struct.pack("<Q", length)


def field(tag: str, value: Value) -> bytes:
    """Encode one field. Different tags, types or values never give the same bytes."""
    if value is None:
        kind, content = b"n", b""
    elif isinstance(value, bytes):
        kind, content = b"b", value
    elif isinstance(value, str):
        kind, content = b"s", value.encode("utf-8", "surrogatepass")
    else:
        kind, content = b"i", struct.pack("<q", value)
    return header(tag, kind, len(content)) + content


def digest(purpose: str, **fields: Value) -> bytes:
    """Return the SHA-256 of `purpose` and then of `fields`, in the order given."""
    encoded = b"".join(field(tag, value) for tag, value in fields.items())
    return hashlib.sha256(field("kvconnector", purpose) + encoded).digest()


def canonical_json(value: Any) -> str:
    """Return JSON that depends on the value alone: sorted keys, no spaces, ASCII."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
