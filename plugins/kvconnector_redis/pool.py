"""Keeps idle connections to each server, and runs pipelines on several servers at once from one thread."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import redis

from kvconnector_redis import errors
from kvconnector_redis.connection import Connection, Pipeline
from kvconnector_redis.settings import Address, Url


@dataclass(frozen=True)
class Route:
    """The server for a command. `asking` says that it is still importing the key's slot."""

    address: Address
    asking: bool = False


class Pool:
    """Connections for any number of threads. Unless `touches`, their reads do not count as uses of a key."""

    def __init__(self, url: Url, touches: bool) -> None:
        self._url, self._touches = url, touches
        self._lock = threading.Lock()
        self._idle: dict[Address, list[Connection]] = {}
        self._is_closed = False
        self.failed: set[Address] = set()
        """The servers whose last exchange failed."""

    def run(self, work: Sequence[tuple[Route, Pipeline]], deadline: float) -> list[list[Any]]:
        """Return each pipeline's replies, error replies included. All are sent before any reply is awaited."""
        replies: list[list[Any]] = [[] for _ in work]
        turns = deque(self._exchange(*each, into, deadline) for each, into in zip(work, replies, strict=True))
        try:
            while turns:
                if next(turns[0], False):
                    turns.rotate(-1)
                else:
                    turns.popleft()
        finally:
            for unfinished in turns:
                unfinished.close()
        return replies

    def disconnect(self, address: Address) -> None:
        """Close a server's idle connections, so that the next call resolves its name and connects again."""
        with self._lock:
            connections = self._idle.pop(address, [])
        for connection in connections:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed, addresses = True, list(self._idle)
        for address in addresses:
            self.disconnect(address)

    def _take_idle(self, address: Address) -> Connection | None:
        while True:
            with self._lock:
                if not (idle := self._idle.get(address)):
                    return None
                connection = idle.pop()
            if connection.is_usable():
                return connection
            connection.close()

    def _exchange(
        self, route: Route, pipeline: Pipeline, replies: list[Any], deadline: float
    ) -> Generator[bool, None, None]:
        address = route.address
        connection = self._take_idle(address)
        try:
            if not connection:
                connection = Connection(self._url, address, deadline)
                if not self._touches:  # Redis before 7.2 answers with an error, which does no harm
                    for _ in connection.exchange(Pipeline([("CLIENT", "NO-TOUCH", "ON")]), [], deadline):
                        yield True
            for _ in connection.exchange(pipeline, replies, deadline, route.asking):
                yield True
            self.failed.discard(address)
            with self._lock:
                if not self._is_closed:
                    self._idle.setdefault(address, []).append(connection)
                    connection = None
        except (OSError, redis.RedisError) as error:
            self.failed.add(address)
            self.disconnect(address)  # the others are probably dead too, and a call is retried only twice
            raise errors.failure(self._url, address, error) from None
        finally:
            if connection:
                connection.close()
