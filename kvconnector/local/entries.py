"""Holds the locations of many blocks in arrays, so that a long chain needs no Python for each block."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvconnector.memory.kernel import Int64s, Mask

Span = tuple[int, int]
"""A first number, and the number after the last."""


class Tail(NamedTuple):
    """The last block that was added to a chain in DRAM."""

    place: int
    serial: int


class Entries:
    """The place, serial number, position, checksum and time of computing of some blocks in one tier, as five rows.

    A tier never gives a serial number to another block. That is how a reader notices that its block was replaced during
    the copy.
    """

    __slots__ = ("table",)

    def __init__(self, table: Int64s) -> None:
        self.table = table

    @classmethod
    def joined(cls, parts: Sequence[Entries]) -> Entries:
        return parts[0] if len(parts) == 1 else cls(np.concatenate([NO_ENTRIES.table, *(p.table for p in parts)], 1))

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, chosen: slice | Mask | Int64s) -> Entries:
        return Entries(self.table[:, chosen])

    @property
    def places(self) -> Int64s:
        return self.table[0]  # type: ignore[no-any-return]

    @property
    def serials(self) -> Int64s:
        return self.table[1]  # type: ignore[no-any-return]

    @property
    def positions(self) -> Int64s:
        return self.table[2]  # type: ignore[no-any-return]

    @property
    def crcs(self) -> Int64s:
        return self.table[3]  # type: ignore[no-any-return]

    @property
    def born(self) -> Int64s:
        return self.table[4]  # type: ignore[no-any-return]


NO_ENTRIES = Entries(np.empty((5, 0), dtype=np.int64))


def stretches(continues: Mask) -> list[Span]:
    """Split items into spans of their indices. `continues[n]` says whether item n + 1 belongs with item n."""
    return list(pairwise([0, *((~continues).nonzero()[0] + 1).tolist(), len(continues) + 1]))


def spans(numbers: Int64s, step: int = 1) -> list[Span]:
    """Return, in order, the spans in which `numbers` rise by `step`. Each ends a step after its last number."""
    if len(numbers) < 2:
        return [(number, number + step) for number in numbers.tolist()]
    parts = stretches(numbers[1:] - numbers[:-1] == step)
    firsts = numbers[[first for first, _ in parts]].tolist()
    return [(number, number + (end - first) * step) for number, (first, end) in zip(firsts, parts, strict=True)]


def counted_up(firsts: Sequence[int] | Int64s, counts: Sequence[int] | Int64s) -> Int64s:
    """Return `counts[n]` consecutive numbers from each `firsts[n]` on, in one array."""
    lengths = np.asarray(counts, dtype=np.int64)
    ends = lengths.cumsum()
    starts: Int64s = (np.asarray(firsts, dtype=np.int64) - ends + lengths).repeat(lengths)
    return starts + np.arange(len(starts))


def among(numbers: Int64s, ascending: Int64s) -> Mask:
    """Say which of `numbers` are in `ascending`. This is `np.isin` without its cost for short arrays."""
    if not len(ascending):
        return np.zeros(len(numbers), dtype=np.bool_)
    found: Mask = ascending.take(ascending.searchsorted(numbers), mode="clip") == numbers
    return found


def without(places: Int64s, others: Int64s) -> Int64s:
    """Return `places` less `others`, which are some of them, in ascending order."""
    if len(others) == len(places):
        return places[:0]
    return places[~among(places, others)] if len(others) else places


def leading(places: Int64s, found: Int64s) -> int:
    """Return how many of `places` come before the first that `found`, an ascending choice of them, lacks."""
    return len(found) if len(found) in (0, len(places)) else int((places[: len(found)] == found).sum())
