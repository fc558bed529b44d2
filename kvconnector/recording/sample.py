"""Defines the sample of one scope's requests that the `local` store keeps, and the bytes of its files.

A request is kept as a few of its keys, called checkpoints: those of its first 32 blocks, and then 16 for each doubling
of its length. Two chains that have a checkpoint in common share all the blocks before it. A file is the scope's
description on one line, followed by records.
"""

import enum
import struct
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

CHECKPOINTS = (*range(32), *((step << power) - 1 for power in range(1, 20) for step in range(17, 33)))
"""The depths of the blocks whose keys are kept."""

_KEY_BYTES = 5
_MAGIC = b"\xa7k"
_FRAME = struct.Struct("<2sHI")  # the magic, and the length and the CRC-32 of what follows
_FIELDS = struct.Struct(
    "<dHIHHB"
)  # time, writer, prompt, the prompt's checkpoints, the first checkpoint here, and flags
_SAME_REQUEST_SECONDS = 2.0


class Flag(enum.IntEnum):
    CONTINUES = 1  # the record adds checkpoints to the last request with its prompt
    LRU = 2  # the writer had KVC_EVICTION=lru
    HASHED = 4  # the chain was made from an engine's hashes, so it may be only a part of a request


@dataclass(slots=True)
class SampledRequest:
    """One request. The first `asked` of `keys` are its prompt's, and the others belong to generated blocks."""

    time: float
    writer: int
    prompt: int
    asked: int
    flags: int
    keys: list[bytes]


def checkpoints_in(blocks: int) -> int:
    """Return how many checkpoints a chain of `blocks` has."""
    return bisect_left(CHECKPOINTS, blocks)


def record(writer: int, prompt: bytes, prompt_blocks: int, flags: int, keys: Sequence[bytes], first: int) -> bytes:
    """Return the record of the chain `keys`, with its checkpoints from number `first` on. `writer` has 16 bits."""
    name = int.from_bytes(prompt[:4], "little")
    fields = _FIELDS.pack(time.time(), writer, name, checkpoints_in(prompt_blocks), first, flags)
    content = fields + b"".join([keys[depth][:_KEY_BYTES] for depth in CHECKPOINTS[first : checkpoints_in(len(keys))]])
    return _FRAME.pack(_MAGIC, len(content), zlib.crc32(content)) + content


def requests(content: bytes) -> list[SampledRequest]:
    """Return the requests in the records `content`, oldest first. A damaged record is left out."""
    found: list[SampledRequest] = []
    latest: dict[int, SampledRequest] = {}
    for body in _intact(content):
        when, writer, prompt, asked, first, flags = _FIELDS.unpack_from(body)
        keys = [body[start : start + _KEY_BYTES] for start in range(_FIELDS.size, len(body), _KEY_BYTES)]
        begun = latest.get(prompt)
        # Ranks that hold the same KV, as with MLA, have one scope, and each records the request.
        is_other_rank = begun and begun.writer != writer and when - begun.time < _SAME_REQUEST_SECONDS
        if not (flags & Flag.CONTINUES or is_other_rank):
            found.append(request := SampledRequest(when, writer, prompt, asked, flags, keys))
            latest[prompt] = request
        elif begun and first <= len(begun.keys) < first + len(keys):
            begun.keys[first:] = keys
    return found


def _intact(content: bytes) -> Iterable[bytes]:
    start = content.find(_MAGIC)
    while 0 <= start <= len(content) - _FRAME.size:
        _, length, crc = _FRAME.unpack_from(content, start)
        if _FIELDS.size <= length <= _FIELDS.size + _KEY_BYTES * len(CHECKPOINTS):
            body = content[start + _FRAME.size : start + _FRAME.size + length]
            if zlib.crc32(body) == crc:
                yield body
                start += _FRAME.size + length - 1
        start = content.find(_MAGIC, start + 1)
