"""Compares the KV that an engine has just computed with the stored KV for the same keys."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconnector.backend import places as sets
from kvconnector.backend.group_job import GroupJob
from kvconnector.keys.scope import Scope
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.gate import Gate
from kvconnector.memory.host import Batch
from kvconnector.memory.kernel import Int64s
from kvconnector.memory.mover import Mover
from kvconnector.telemetry.logs import Warnings

# The largest mean distance of a block's tensors that still counts as the same KV. The same tokens give other last bits
# in a batch of another shape; docs/audit.md has the measurements behind these values.
TOLERANCES = {
    "float64": 1e-4,
    "float32": 1e-3,
    "float16": 0.02,
    "bfloat16": 0.08,
    "float8_e4m3fn": 0.15,
    "float8_e4m3fnuz": 0.15,
    "float8_e5m2": 0.2,
    "float8_e5m2fnuz": 0.2,
}
# The same for any one tensor, since the mean of a deep model would hide a few layers that are wholly wrong.
TENSOR_TOLERANCE = 0.5
_SCRATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Values:
    """How to read a block as numbers: the dtype and the byte range of each tensor's part."""

    pieces: tuple[tuple[str, slice], ...]

    @classmethod
    def of(cls, cache: PagedCache) -> Values | None:
        """Return None unless the whole block is floating-point numbers of known types."""
        sizes = [piece.item_bytes * math.prod(piece.shape) for piece in cache.layout._pieces]
        ranges = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        stand_in = cache._value_dtype
        dtypes = [stand_in if piece.dtype == "uint8" and stand_in else piece.dtype for piece in cache.layout._pieces]
        if not TOLERANCES.keys() >= set(dtypes):
            return None
        return cls(tuple(zip(dtypes, ranges, strict=True)))

    @property
    def tolerance(self) -> float:
        """The tolerance of the least precise dtype, since its rounding errors reach the other tensors too."""
        return max(TOLERANCES[dtype] for dtype, _ in self.pieces)

    def distances(self, fresh: NDArray[np.uint8], stored: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Return the relative L2 differences, with a row for each block and a column for each of its tensors."""
        found = np.zeros((len(fresh), len(self.pieces)))
        with np.errstate(all="ignore"):
            for column, (dtype, span) in enumerate(self.pieces):
                one, other = _numbers(fresh[:, span], dtype), _numbers(stored[:, span], dtype)
                if not (finite := np.isfinite(one) & np.isfinite(other)).all():
                    # An infinity or a NaN matches only the same on the other side.
                    alike = finite | (one == other) | (np.isnan(one) & np.isnan(other))
                    found[~alike.all(axis=1), column] = np.inf
                    one, other = np.where(finite, one, 0), np.where(finite, other, 0)
                scale = np.maximum(_norms(one), _norms(other))
                found[:, column] += np.where(scale > 0, _norms(one - other) / scale, 0)
        return found


class Comparison:
    """Audits one job, a few blocks at a time, in two buffers of at most 16 MiB or one block each."""

    def __init__(self, job: GroupJob, values: Values) -> None:
        self.job, self.values = job, values
        self.compared = self.mismatched = 0
        self.worst_mean = self.worst_tensor = 0.0
        layout, places = job.scope.layout, np.array(sets.listed(job.wanted), dtype=np.int64)
        count = max(1, min(len(places), _SCRATCH_BYTES // layout.block_bytes))
        self.rounds = [places[first : first + count] for first in range(0, len(places), count)]
        self._fresh, self._stored = np.empty((2, count, layout.block_bytes), dtype=np.uint8)
        regions = np.array([[self._stored.ctypes.data, layout.block_bytes, layout.block_bytes]], dtype=np.int64)
        self._scratch = PagedCache(layout, count, regions, self._stored)

    @classmethod
    def of(cls, job: GroupJob) -> Comparison | None:
        """Return None for a cache whose bytes cannot be read as numbers."""
        values = job.cache and Values.of(job.cache)
        return cls(job, values) if values else None

    def scratch_job(self, places: Int64s) -> GroupJob:
        """Return a job that loads the stored blocks at `places` into the buffer, and not into the engine's memory."""
        scratch, table = self.job.only(sets.of(places)), np.zeros(self.job.length - self.job.start, dtype=np.int64)
        table[places - scratch.start] = np.arange(len(places))
        scratch.cache, scratch.ready, scratch.table = self._scratch, None, table
        return scratch

    def compare(self, loaded: GroupJob, mover: Mover, gate: Gate) -> None:
        """Compare the blocks that a `scratch_job` has loaded with the engine's."""
        job, places = self.job, np.array(sets.listed(loaded.done())) - self.job.start
        assert job.cache is not None and job.table is not None and loaded.table is not None
        fresh = self._fresh[: len(places)]
        objects = fresh.ctypes.data + np.arange(len(places), dtype=np.int64) * fresh.shape[1]
        mover.move(gate, job.cache, job.ready, job.table[places], Batch(objects, np.zeros(len(places), np.uint32)))
        distances = self.values.distances(fresh, self._stored[loaded.table[places]])
        means, largest = distances.mean(axis=1), distances.max(axis=1)
        self.compared += len(places)
        self.mismatched += int((~((means <= self.values.tolerance) & (largest <= TENSOR_TOLERANCE))).sum())
        self.worst_mean = max(self.worst_mean, float(means.max()))
        self.worst_tensor = max(self.worst_tensor, float(largest.max()))


class Reporter:
    """Logs what audits find, each kind at most once a minute. The metrics count all of it."""

    def __init__(self) -> None:
        self._warnings = Warnings()

    def mismatch(self, comparison: Comparison, adopted: Sequence[Scope], cannot_remove: list[str]) -> None:
        scope = comparison.job.scope
        identities = " or ".join(dict.fromkeys(each._short_id for each in (scope, *adopted)))
        self._warnings.warn(
            "mismatch",
            f"an audit found wrong KV in the store: {comparison.mismatched} of {comparison.compared} blocks differ "
            f"from freshly computed ones, by up to {comparison.worst_mean:.3g} on average and "
            f"{comparison.worst_tensor:.3g} in one tensor, where {comparison.values.tolerance:g} and "
            f"{TENSOR_TOLERANCE:g} are allowed, "
            f"for the model {scope.model.name!r} (weights {scope.model.weights}, identity "
            f"{identities}, namespace {scope.namespace!r}, {scope.layout!r}); they are being replaced"
            + "".join(f", but the {name} backend cannot remove blocks and may keep them" for name in cannot_remove),
        )

    def cannot_compare(self, job: GroupJob) -> None:
        message = f"an audit passed over {job.scope.layout!r}, which is not all floating-point numbers"
        self._warnings.warn("dtype", message)


def _norms(rows: NDArray[Any]) -> NDArray[Any]:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))  # type: ignore[no-any-return]


def _numbers(raw: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    if dtype.startswith("float8"):
        return _fp8_table(dtype)[raw]
    if dtype == "bfloat16":  # the upper half of a float32
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(dtype).astype(np.promote_types(dtype, np.float32), copy=False)


@functools.cache
def _fp8_table(dtype: str) -> NDArray[np.float32]:
    """Return the number that each of the 256 bytes stands for. NumPy has no fp8, and torch may not be installed."""
    mantissa_bits = 3 if "e4m3" in dtype else 2
    unsigned_zero = dtype.endswith("fnuz")
    bias = 2 ** (6 - mantissa_bits) - (0 if unsigned_zero else 1)
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    significand = np.minimum(exponent, 1) + mantissa / 2**mantissa_bits
    positive = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == "float8_e5m2":
        positive[124:] = np.inf, np.nan, np.nan, np.nan
    elif dtype == "float8_e4m3fn":
        positive[127] = np.nan
    table: NDArray[np.float32] = np.concatenate([positive, -positive]).astype(np.float32)
    if unsigned_zero:
        table[128] = np.nan
    return table
