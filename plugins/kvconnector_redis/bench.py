"""Gives `kvconnector bench` its baselines: redis-py at its best, and bare reads from the socket. Neither verifies."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import redis

from kvconnector import BackendUnavailable
from kvconnector.settings import Settings
from kvconnector_redis import parts
from kvconnector_redis.connection import Pipeline, client_class, place_of
from kvconnector_redis.servers import FULL, Servers
from kvconnector_redis.settings import Url, ValkeySettings

_THREADS = (1, 2, 4, 8)
_BATCH_BYTES = (1 << 20, 4 << 20, 16 << 20)
_READ_BYTES = (64 << 10, 1 << 20)
_SECONDS = 300.0

Read = Callable[[Sequence[str], Sequence[memoryview]], None]


@contextmanager
def contenders(
    cache_regions: Sequence[tuple[int, int, int]], block_ids: Sequence[int]
) -> Iterator[dict[str, Callable[[], None]]]:
    """Store as many bytes again, and yield functions that each read them all into one buffer of their full size.

    Each has the number of threads and the batch size with which it was fastest. The server needs room for the copy.
    """
    url = ValkeySettings.read(Settings.load()).url
    block_bytes = sum(size for _, _, size in cache_regions)
    spans = parts.spans(block_bytes) if block_bytes > parts.LARGEST_VALUE else [slice(None)]
    flat = np.ones((len(block_ids), block_bytes), dtype=np.uint8)
    buffers: list[memoryview] = [row[span].data for row in flat for span in spans]
    run = secrets.token_hex(8)
    names = [f"kvc1-bench-{run}-{number}" for number in range(len(buffers))]
    no_room = BackendUnavailable(f"the server needs room for another {flat.nbytes >> 20} MiB")

    def with_client(client: Any, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        values = client.mget_nonatomic(names) if servers.is_cluster else client.mget(names)
        for value, buffer in zip(values, buffers, strict=True):
            if value is None:
                raise no_room
            np.copyto(np.frombuffer(buffer, np.uint8), np.frombuffer(value, np.uint8))  # which releases the GIL

    def from_socket(names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        if None in servers.run(Pipeline([("GET", name) for name in names], buffers, fills=True), _deadline()):
            raise no_room

    def read_all(read: Read, pool: ThreadPoolExecutor, batch_bytes: int) -> None:
        step = max(1, batch_bytes // len(buffers[0]))
        batches = [slice(first, first + step) for first in range(0, len(names), step)]
        list(pool.map(read, [names[some] for some in batches], [buffers[some] for some in batches]))

    def fastest(reads: Sequence[Read]) -> Callable[[], None]:
        ways = [partial(read_all, *way) for way in itertools.product(reads, pools, _BATCH_BYTES)]
        return min(sorted(ways, key=_time)[:4], key=lambda way: min(_time(way), _time(way)))

    with ExitStack() as undo:
        servers = undo.enter_context(closing(Servers(url, True, _deadline())))
        undo.callback(lambda: servers.each("UNLINK", names, _deadline()))
        if FULL in servers.run(Pipeline([("SET", name) for name in names], buffers), _deadline()):
            raise no_room
        pools = [undo.enter_context(ThreadPoolExecutor(threads)) for threads in _THREADS]
        clients = [undo.enter_context(closing(_client(url, servers.is_cluster, size))) for size in _READ_BYTES]
        yield {
            "raw client, best get": fastest([partial(with_client, client) for client in clients]),
            "bare socket reads": fastest([from_socket]),
        }


def _client(url: Url, is_cluster: bool, read_bytes: int) -> Any:
    options = {**url.options, **place_of(url.address), "socket_timeout": _SECONDS, "socket_read_size": read_bytes}
    if is_cluster:
        del options["db"]
        return redis.RedisCluster(ssl=url.uses_tls, **options)
    return redis.Redis.from_pool(redis.ConnectionPool(connection_class=client_class(url, url.address), **options))


def _time(function: Callable[[], None]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def _deadline() -> float:
    return time.monotonic() + _SECONDS
