"""Sends each command to the server that has its key: the only one, or a primary of a cluster.

redis-py's cluster client is not used. It does much work in Python for each command, and retries without a deadline.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hiredis import ReplyError
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from kvconnector_redis import errors
from kvconnector_redis.connection import Command, Pipeline, time_left
from kvconnector_redis.pool import Pool, Route
from kvconnector_redis.settings import Address, Url

_MOST_REDIRECTS = 8
_NOT_A_CLUSTER = ("ERR", "NOPERM")  # how CLUSTER SLOTS fails on a single server

FULL = object()
"""The reply to a write for which the server has no memory."""


@dataclass(frozen=True)
class _Cluster:
    """`owners` has each slot's index in `primaries`. A slot without an owner gets the first, which will say so."""

    primaries: list[Address]
    replicas: list[Address]
    owners: list[int]


class Servers:
    """The server or cluster at `url`. Methods raise `ConfigError`, `ConnectionError` or `TimeoutError`."""

    def __init__(self, url: Url, touches: bool, deadline: float) -> None:
        self._url, self._pool = url, Pool(url, touches)
        self._is_stale = False
        try:
            self._cluster = self._read_slots(url.address, deadline)
        except BaseException:
            self._pool.close()
            raise

    @property
    def is_cluster(self) -> bool:
        return self._cluster is not None

    def primaries(self, deadline: float) -> list[Address]:
        """Return the servers that hold keys now."""
        self._is_stale = True
        return cluster.primaries if (cluster := self._current(deadline)) else [self._url.address]

    def ask(self, address: Address, command: Command, deadline: float) -> Any:
        """Return one server's reply to a command that has no key."""
        if isinstance(reply := self._reply(address, command, deadline), ReplyError):
            raise errors.refusal(address, str(reply))
        return reply

    def each(self, verb: str, keys: Sequence[str], deadline: float) -> list[Any]:
        """Run a command on each key by itself, since in a cluster the keys of one command must share a slot."""
        return self.run(Pipeline([(verb, key) for key in keys]), deadline)

    def run(self, pipeline: Pipeline, deadline: float) -> list[Any]:
        """Return the replies to commands whose first argument is their one key. A key of another type gives -1."""
        if not pipeline.commands:
            return []
        replies: list[Any] = [None] * len(pipeline.commands)
        try:
            routes = self._routes(pipeline.commands, deadline)
            for _ in range(_MOST_REDIRECTS):
                if not (routes := self._attempt(pipeline, routes, replies, deadline)):
                    return replies
            raise ConnectionError("the cluster's nodes disagree about which of them has a slot")
        except OSError:
            self._is_stale = True
            raise

    def close(self) -> None:
        self._pool.close()

    def _routes(self, commands: Sequence[Command], deadline: float) -> dict[Route, list[int]]:
        if not (cluster := self._current(deadline)):
            return {Route(self._url.address): list(range(len(commands)))}
        shares: list[list[int]] = [[] for _ in cluster.primaries]
        for at, command in enumerate(commands):
            shares[cluster.owners[key_slot(str(command[1]).encode())]].append(at)
        return {Route(address): share for address, share in zip(cluster.primaries, shares, strict=True) if share}

    def _attempt(
        self, pipeline: Pipeline, routes: dict[Route, list[int]], replies: list[Any], deadline: float
    ) -> dict[Route, list[int]]:
        """Fill in `replies`, and return the commands that were redirected."""
        answers = self._pool.run([(route, pipeline.select(share)) for route, share in routes.items()], deadline)
        redirected = defaultdict(list)
        for (route, share), answer in zip(routes.items(), answers, strict=True):
            for at, reply in zip(share, answer, strict=True):
                if type(reply) is ReplyError:
                    reply = self._interpret(route.address, str(reply))
                    if isinstance(reply, Route):
                        redirected[reply].append(at)
                replies[at] = reply
        return redirected

    def _interpret(self, address: Address, error: str) -> object:
        """Return the reply that stands for `error`, or the `Route` to which it redirects."""
        code = error.partition(" ")[0]
        if code == "OOM":
            return FULL
        if code == "WRONGTYPE":
            return -1
        if code in ("MOVED", "ASK") and self._cluster:
            self._is_stale |= code == "MOVED"
            host, _, port = error.split()[2].rpartition(":")
            return Route(_node(address, host, int(port)), asking=code == "ASK")
        self._pool.disconnect(address)  # after a failover, the same name leads to the new primary
        raise errors.refusal(address, error)

    def _current(self, deadline: float) -> _Cluster | None:
        """Return the slots' owners. After a failure or a move they are read again, from the first node that answers."""
        if not (self._cluster and self._is_stale):
            return self._cluster
        known = dict.fromkeys([*self._cluster.primaries, *self._cluster.replicas, self._url.address])
        *others, last = sorted(known, key=self._pool.failed.__contains__)
        self._is_stale = False  # other threads go on with the old owners meanwhile
        for address in others:
            try:
                self._cluster = self._read_slots(address, time.monotonic() + time_left(deadline) / 2) or self._cluster
                return self._cluster
            except OSError:
                time_left(deadline)
        self._cluster = self._read_slots(last, deadline) or self._cluster
        return self._cluster

    def _read_slots(self, address: Address, deadline: float) -> _Cluster | None:
        """Return the cluster as one node sees it, or None if that is a single server."""
        if isinstance(ranges := self._reply(address, ("CLUSTER", "SLOTS"), deadline), ReplyError):
            if str(ranges).startswith(_NOT_A_CLUSTER):
                return None
            raise errors.refusal(address, str(ranges))
        if not ranges:
            raise ConnectionError(f"the server at {address} is a node of a cluster that has no slots assigned yet")
        primaries: dict[Address, int] = {}
        replicas, owners = [], [0] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, *nodes in ranges:
            primary, *others = (_node(address, (host or b"").decode(), port) for host, port, *_ in nodes)
            owners[first : last + 1] = [primaries.setdefault(primary, len(primaries))] * (last + 1 - first)
            replicas += others
        return _Cluster(list(primaries), replicas, owners)

    def _reply(self, address: Address, command: Command, deadline: float) -> Any:
        return self._pool.run([(Route(address), Pipeline([command]))], deadline)[0][0]


def _node(asked: Address, host: str, port: int) -> Address:
    """Return a node's address. An empty host means that of the node which was asked."""
    return Address(host or (asked.host if asked.port else "localhost"), port)
