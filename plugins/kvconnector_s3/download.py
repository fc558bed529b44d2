"""Presents the body of a GET as a stream, which holds only one chunk of it at a time."""

import io
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvconnector_s3.client import Client

CHUNK_BYTES = 512 << 10  # small enough to stay in the CPU's cache from one copy to the next


class Download(io.RawIOBase):
    """The bytes of `chunks`. Reading raises `TimeoutError` after `deadline`, a value of `time.monotonic`."""

    def __init__(self, client: Client, chunks: Iterator[bytes], deadline: float) -> None:
        self._client, self._chunks, self._deadline = client, chunks, deadline
        self._unread = np.empty(0, np.uint8)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread.size:
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"{self._client} did not send an object in time")
            with self._client.translating():
                self._unread = np.frombuffer(next(self._chunks, b""), np.uint8)
        target = np.frombuffer(buffer, np.uint8)[: self._unread.size]
        target[:] = self._unread[: target.size]  # numpy copies without the GIL
        self._unread = self._unread[target.size :]
        return target.size

    def close(self) -> None:
        self._chunks, self._unread = iter(()), np.empty(0, np.uint8)  # obstore ends a request whose stream is dropped
        super().close()
