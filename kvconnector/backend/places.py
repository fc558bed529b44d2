"""Sets of places, each kept as an integer in which bit n stands for place n.

A call combines such sets many times. On integers that takes no numpy call, and so never releases the GIL.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvconnector.memory.kernel import Int64s, Mask

Places = int
Selection = range | Int64s
"""Places in the order in which they were given. It is a range if they are consecutive."""

_FEW = 8  # up to this many are listed faster without numpy


def between(start: int, end: int) -> Places:
    """Return the places from `start` up to, but not including, `end`."""
    return (1 << end) - (1 << start) if start < end else 0


def first(places: Places) -> int:
    """Return the lowest of `places`, which must not be empty."""
    return (places & -places).bit_length() - 1


def listed(places: Places) -> Sequence[int]:
    """Return `places` in ascending order: as a range if they are consecutive, and otherwise as a list."""
    start, end, count = max(0, first(places)), places.bit_length(), places.bit_count()
    if end - start == count:
        return range(start, end)
    if count > _FEW:
        return np.flatnonzero(as_mask(places, end)).tolist()
    found = []
    while places:
        found.append(first(places))
        places &= places - 1
    return found


def as_mask(places: Places, length: int) -> Mask:
    """Return an array that says which of the places below `length` are among `places`. None may lie beyond."""
    packed = np.frombuffer(places.to_bytes(-(-length // 8), "little"), dtype=np.uint8)
    return np.unpackbits(packed, count=length, bitorder="little").view(np.bool_)


def of_mask(mask: Mask) -> Places:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def of(selection: Selection) -> Places:
    """Return the set of the places in `selection`, none of which may be negative."""
    if isinstance(selection, range):
        return between(selection.start, selection.stop)
    if not len(selection):
        return 0
    start = int(selection.min())
    mask = np.zeros(int(selection.max()) - start + 1, dtype=np.bool_)
    mask[selection - start] = True
    return of_mask(mask) << start


def select(given: Iterable[int], end: int) -> Selection | None:
    """Return `given` as a `Selection`, or None unless all are integers from 0 up to, but not including, `end`."""
    places = given if isinstance(given, range | list | np.ndarray) else list(given)
    if not (count := len(places)):
        return range(0)
    if type(start := places[0]) is int and (count == 1 or (isinstance(places, range) and places.step == 1)):
        return range(start, start + count) if 0 <= start <= end - count else None
    array = np.asarray(places)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= end:
        return None
    array, start = array.astype(np.int64, copy=False), int(start)
    is_run = array[-1] - start == count - 1 and (array[1:] > array[:-1]).all()
    return range(start, start + count) if is_run else array
