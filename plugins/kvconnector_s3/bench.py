"""Gives `kvconnector bench` its baseline: obstore alone, at its fastest, which verifies nothing."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from kvconnector.settings import Settings
from kvconnector_s3.client import Client

_OBJECT_BYTES = 16 << 20  # objects have a power of two of blocks, and at least this size, as packs do
_THREADS = (2, 4, 16, 32)
_CHUNKS = (None, 256 << 10, 1 << 20)  # None reads an object at once, into memory that obstore allocates
_TIMEOUT = 120


@contextmanager
def contenders(
    cache_regions: Sequence[tuple[int, int, int]], block_ids: Sequence[int]
) -> Iterator[dict[str, Callable[[], None]]]:
    """Store as many bytes as the blocks have, and yield the fastest of several ways to read them all into memory."""
    block_bytes = sum(size for _, _, size in cache_regions)
    size, step = block_bytes * len(block_ids), block_bytes << ((_OBJECT_BYTES - 1) // block_bytes).bit_length()
    memory = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    client = Client(Settings.load())
    obstore, folder = client.obstore, f"{client.location.prefix}kvconnector-bench-{secrets.token_hex(8)}"
    parts = {f"{folder}/{at}": memory[at : at + step] for at in range(0, size, step)}

    def read(chunk_bytes: int | None, name: str) -> object:
        def get(store: object) -> object:
            if chunk_bytes is None:
                return obstore.get(store, name).bytes()
            rest = parts[name]
            for chunk in obstore.get(store, name).stream(chunk_bytes):
                rest[: len(chunk)] = np.frombuffer(chunk, np.uint8)
                rest = rest[len(chunk) :]
            return None

        return client.request(get, _TIMEOUT)

    def read_all(threads: int, chunk_bytes: int | None) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(functools.partial(read, chunk_bytes), parts))

    try:
        for name, part in parts.items():
            put = functools.partial(obstore.put, path=name, file=part.data, use_multipart=False)
            client.request(put, _TIMEOUT)
        ways = [functools.partial(read_all, *way) for way in itertools.product(_THREADS, _CHUNKS)]
        yield {"raw client, best get": min(ways, key=_best_seconds)}
    finally:
        client.request(lambda store: obstore.delete(store, list(parts)), _TIMEOUT)
        client.close()


def _best_seconds(run: Callable[[], None]) -> float:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
