"""SHA-256 of tensors in memory, on several threads, and only once for the same bytes.

A model is identified again before each call, to notice edits. So every tensor first gets a checksum, at memory speed on
its own device, and the process remembers the SHA-256 of each checksum. The checksums are keyed with a random secret, so
that nobody can prepare two tensors that share one. They never leave the process.
"""

import functools
import hashlib
import os
import secrets
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import xxhash

from kvconnector.base.tensors import byte_range, host_bytes

_THREADS = 16
_SMALL_BYTES = 64 << 10  # hashed at once, as a thread and a checksum would cost more
_STEP_BYTES = 8 << 20  # of host memory for each thread
_DEVICE_STEP_BYTES = 32 << 20  # takes twice as much device memory for the products
_COPIED_BYTES = 1 << 30  # of temporary tensors that wait for a thread
_ROW_WORDS = 4096
_REMEMBERED = 1 << 18

_seed = secrets.randbits(64)
_factors = secrets.token_bytes(8 * _ROW_WORDS)
_known: dict[bytes, bytes] = {}


@dataclass
class Hash:
    """The SHA-256 of a tensor's elements in logical order. `value` is set when the `Hasher` context exits."""

    value: bytes = b""


@dataclass(frozen=True)
class _Job:
    tensor: Any
    copied_bytes: int
    result: Hash
    future: Future[bytes]
    device_checksum: bytes | None


class Hasher:
    """A context in which tensors are hashed in the background."""

    def __init__(self) -> None:
        self._threads = min(_THREADS, len(os.sched_getaffinity(0)))
        self._pool = ThreadPoolExecutor(self._threads, "kvconnector-hash")
        self._jobs: deque[_Job] = deque()

    def __enter__(self) -> "Hasher":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            while self._jobs and error is None:
                self._finish_oldest()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def submit(self, tensor: Any, copied: bool) -> Hash:
        """Start to hash a dense tensor. If it may be `copied` for this purpose, wait until few such are in memory."""
        if tensor.nbytes <= _SMALL_BYTES:
            return Hash(_sha256(tensor))
        # A device is read on this thread first, which also waits for the writes on this thread's stream.
        checksum = None if _on_host(tensor) else _checksum(tensor)
        if checksum and (known := _known.get(checksum)):
            return Hash(known)
        future = self._pool.submit(_sha256 if checksum else _hash_on_host, tensor)
        self._jobs.append(job := _Job(tensor, tensor.nbytes * copied, Hash(), future, checksum))
        while len(self._jobs) > 4 * self._threads or sum(each.copied_bytes for each in self._jobs) > _COPIED_BYTES:
            self._finish_oldest()
        return job.result

    def _finish_oldest(self) -> None:
        job = self._jobs.popleft()
        job.result.value = job.future.result()
        if job.device_checksum:
            _remember(job.tensor, job.device_checksum, job.result.value)


def _on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _hash_on_host(tensor: Any) -> bytes:
    checksum = _checksum(tensor)
    if not (digest := _known.get(checksum)):
        _remember(tensor, checksum, digest := _sha256(tensor))
    return digest


def _remember(tensor: Any, checksum: bytes, digest: bytes) -> None:
    if _checksum(tensor) == checksum:  # or another thread wrote to it, and the digest is of other bytes
        if len(_known) >= _REMEMBERED:
            _known.clear()
        _known[checksum] = digest


def _sha256(tensor: Any) -> bytes:
    content = hashlib.sha256()
    for part in host_bytes(tensor, _steps(tensor, _STEP_BYTES)):
        content.update(part)
    return content.digest()


def _steps(tensor: Any, size: int) -> Iterator[tuple[int, int]]:
    return ((offset, min(size, tensor.nbytes - offset)) for offset in range(0, tensor.nbytes, size))


def _checksum(tensor: Any) -> bytes:
    # The bytes are read in the order in which they lie, so that a transposed tensor is not copied.
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    checksum = xxhash.xxh3_128(repr((tensor.device.type, tensor.dtype, tensor.shape, order)).encode(), seed=_seed)
    tensor = tensor.permute(order)
    for part in host_bytes(tensor, _steps(tensor, _STEP_BYTES)) if _on_host(tensor) else [_row_sums(tensor)]:
        checksum.update(part)
    return checksum.digest()


def _row_sums(tensor: Any) -> Any:
    """Reduce each 16 KiB on the device to a sum of 32-bit words, each times its own random 64-bit factor.

    Any change keeps a sum with a probability of at most 2**-33. With 64-bit words, two changes of sign would cancel.
    """
    torch, sums = sys.modules["torch"], []
    for offset, length in _steps(tensor, _DEVICE_STEP_BYTES):
        part = byte_range(tensor, offset, length)
        if (missing := -length % (4 * _ROW_WORDS)) or part.storage_offset() % 4:
            part = torch.cat([part, part.new_zeros(missing)])
        sums.append((part.view(torch.int32).view(-1, _ROW_WORDS) * _factors_on(tensor.device)).sum(1))
    return torch.cat(sums).cpu().numpy()


@functools.cache
def _factors_on(device: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(_factors), dtype=torch.int64).to(device)
