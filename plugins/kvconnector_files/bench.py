"""Gives `kvconnector bench` its baseline: plain reads of files on the same volume, which verify nothing."""

import math
import mmap
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ctypes import memmove
from functools import partial
from pathlib import Path

import numpy as np

from kvconnector.settings import Settings

_FILE_BYTES = 16 << 20
_THREADS = (1, 2, 4, 8, 16, 32)
_TRIALS = 3


@contextmanager
def contenders(
    cache_regions: Sequence[tuple[int, int, int]], block_ids: Sequence[int]
) -> Iterator[dict[str, Callable[[], None]]]:
    """Store the blocks a second time, outside the limit, and yield a function that reads them into one flat buffer.

    It uses the number of threads that was fastest in a trial.
    """
    block_bytes = sum(size for _, _, size in cache_regions)
    memory = mmap.mmap(-1, block_bytes * len(block_ids), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    flat, end = memoryview(memory), np.frombuffer(memory, np.uint8).ctypes.data
    for block in block_ids:
        for address, stride, size in cache_regions:
            memmove(end, address + block * stride, size)
            end += size
    step = block_bytes * math.ceil(_FILE_BYTES / block_bytes)
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="kvconnector-bench-", dir=Settings.load().files_dir)
        folder = Path(stack.enter_context(scratch))
        parts = {folder / str(start): flat[start : start + step] for start in range(0, len(flat), step)}
        for path, part in parts.items():
            path.write_bytes(part)

        def read_all(pool: ThreadPoolExecutor) -> None:
            list(pool.map(_read, parts, parts.values()))

        ways = {threads: partial(read_all, stack.enter_context(ThreadPoolExecutor(threads))) for threads in _THREADS}
        _, best = min((_seconds(way), threads) for _ in range(_TRIALS) for threads, way in ways.items())
        yield {f"plain reads, {best} at a time": ways[best]}


def _read(path: Path, buffer: memoryview) -> None:
    with path.open("rb", buffering=0) as file:
        while buffer:
            if not (count := file.readinto(buffer)):
                raise OSError(f"{str(path)!r} is shorter than it was written")
            buffer = buffer[count:]


def _seconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
