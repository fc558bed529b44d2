"""Reads and writes the text `<full>+sampled:<sampled>`, which holds two digests of the same weights.

The full digest covers every byte, and new blocks are stored under it. The sampled digest finds the blocks that were
stored under KVC_FINGERPRINT=sampled or by version 0.1. The pair is plain text so that it is still found when a caller
embeds it, such as in the JSON for a model with a draft model. It is part of the stored format.
"""

import re
from typing import NamedTuple

from kvconnector.keys import encoding

_JOINT = "+sampled:"
_PAIR = re.compile(rf"([0-9a-f]{{64}}){re.escape(_JOINT)}([0-9a-f]{{64}})")


class Pair(NamedTuple):
    """Two digests of the same weights, in hexadecimal."""

    full: str
    sampled: str


def join(full: str, sampled: str) -> str:
    """Return the text for both digests. They are equal where every tensor is smaller than its samples."""
    if full == sampled:
        return full
    # The samples are read afresh each time, so they also guard a full digest that was remembered or taken on trust.
    return f"{encoding.digest('paired', full=full, sampled=sampled).hex()}{_JOINT}{sampled}"


def pairs_in(text: str) -> tuple[Pair, ...]:
    return tuple(Pair(*found) for found in _PAIR.findall(text)) if _JOINT in text else ()


def as_full(text: str) -> str:
    """Return `text` with each pair replaced by its full digest."""
    return _PAIR.sub(r"\1", text) if _JOINT in text else text


def as_sampled(text: str) -> str:
    """Return `text` with each pair replaced by its sampled digest."""
    return _PAIR.sub(r"\2", text) if _JOINT in text else text
