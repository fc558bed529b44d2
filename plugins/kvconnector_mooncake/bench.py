"""Gives `kvconnector bench` its baseline: Mooncake's own client in this process, which verifies nothing."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from kvconnector import BackendUnavailable
from kvconnector.settings import Settings
from kvconnector_mooncake.process import import_failure, mooncake_folder
from kvconnector_mooncake.settings import MooncakeSettings, Setup

_OBJECTS_A_CALL = 32  # the batch size at which the raw client is fastest
_PIECES_A_CALL = 32768  # half of what its queue holds


@contextmanager
def contenders(
    cache_regions: Sequence[tuple[int, int, int]], block_ids: Sequence[int]
) -> Iterator[dict[str, Callable[[], None]]]:
    """Store the blocks a second time, and yield functions that each read them all. The pool needs room for that copy.

    The contiguous get fills one flat buffer. The scattered get puts each piece back in its place in the cache.
    """
    sizes = [size for _, _, size in cache_regions]
    block_bytes, count = sum(sizes), len(block_ids)
    pieces = [[address + block * stride for address, stride, _ in cache_regions] for block in block_ids]
    run = secrets.token_hex(8)
    names = [f"kvconnector-bench-{run}-{number}" for number in range(count)]
    flat = np.ones((count, block_bytes), dtype=np.uint8)
    rows = [row.ctypes.data for row in flat]
    setup = MooncakeSettings.read(Settings.load()).setup(0)

    def each_batch(method: Any, places: Sequence[Any], size: Any, step: int, expected: int) -> None:
        for first in range(0, count, step):
            some = slice(first, first + step)
            if wrong := set(method(names[some], places[some], [size] * len(names[some]))) - {expected}:
                hint = f"; the pool needs room for another {flat.nbytes >> 20} MiB" if not expected else ""
                raise BackendUnavailable(f"Mooncake's raw client gave {min(wrong)}{hint}")

    with ExitStack() as undo:
        store = _join(setup, undo)
        ends = [(address, address + max(block_ids) * stride + size) for address, stride, size in cache_regions]
        for begin, end in _merged([*ends, (rows[0], rows[0] + flat.nbytes)]):
            if code := store.register_buffer(begin, end - begin):
                raise BackendUnavailable(f"Mooncake's raw client gave {code} for registering the cache")
        undo.callback(store.batch_remove, names, True)
        step = max(1, min(_OBJECTS_A_CALL, _PIECES_A_CALL // len(sizes)))
        each_batch(store.batch_put_from_multi_buffers, pieces, sizes, step, 0)
        yield {
            "raw client, contiguous get": lambda: each_batch(
                store.batch_get_into, rows, block_bytes, _OBJECTS_A_CALL, block_bytes
            ),
            "raw client, scattered get": lambda: each_batch(
                store.batch_get_into_multi_buffers, pieces, sizes, step, block_bytes
            ),
        }


def _join(setup: Setup, undo: ExitStack) -> Any:
    """Start a client with the same settings as the backend's."""
    for name, value in setup.variables.items():
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = value
    mooncake_folder()
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise import_failure(str(error)) from None
    store = MooncakeDistributedStore()
    if code := store.setup(**setup.arguments):
        raise BackendUnavailable(f"Mooncake's raw client could not join the master at {setup.master}: {code}")
    undo.callback(store.close)
    return store


def _merged(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the spans that overlap, which Mooncake would refuse to register."""
    merged: list[tuple[int, int]] = []
    for begin, end in sorted(spans):
        if merged and begin < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((begin, end))
    return merged
