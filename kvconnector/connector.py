"""Connector: lookup, load and save."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from prometheus_client import CollectorRegistry

from kvconnector import groups
from kvconnector.cache import PagedCache
from kvconnector.calls import Call, Calls, Plan
from kvconnector.errors import whole_number
from kvconnector.identity import ModelIdentity
from kvconnector.layout import Layout
from kvconnector.logs import Warnings
from kvconnector.metrics import Metrics
from kvconnector.part import HOLE, Part
from kvconnector.plans import Plans, Span
from kvconnector.prefix import Prefix
from kvconnector.request import Verb
from kvconnector.result import Transfer
from kvconnector.scope import Scope
from kvconnector.settings import Settings
from kvconnector.tier import open_tiers
from kvconnector.transfer import engine_lock
from kvconnector.transfer.mover import Mover

_T = TypeVar("_T")
_LONGEST_POLL = 0.05


def connect(
    model: ModelIdentity, cache: PagedCache | Layout | Sequence[PagedCache | Layout], **settings: Any
) -> Connector:
    """Read the settings, open the backend and warm it up.

    `cache` is this process's `PagedCache`, or a list with one for each cache group. A `Layout` in its place, or in
    the list, stands for a shard held elsewhere, which a lookup must find too. `settings` are the KVC_* variables
    in lower case without the prefix, and beat them. Raises `ConfigError` or `BackendUnavailable`.
    """
    given = list(cache) if isinstance(cache, list | tuple) else [cache]
    if not given or not all(isinstance(item, PagedCache | Layout) for item in given):
        raise ValueError("cache must be a PagedCache or a Layout, or a list of them: see PagedCache.from_tensors")
    caches = [item for item in given if isinstance(item, PagedCache)]
    if len({item.layout for item in caches}) < len(caches):
        raise ValueError("two caches have the same layout and would share keys: give each its own group or shard")
    layouts = [item.layout for item in caches] + [item for item in given if isinstance(item, Layout)]
    return Connector(model, caches, list(dict.fromkeys(layouts)), Settings.load(**settings))


class Prefetch:
    """The hint that a request is queued."""

    def __init__(self, withdraw: Callable[[], None]) -> None:
        self._withdraw = withdraw

    def withdraw(self) -> None:
        """Take the hint back, because the request has ended. Doing so twice is harmless."""
        self._withdraw()


class Connector:
    """Made by `connect`, and safe to share between threads.

    Counts are in blocks of the prefix. `block_ids` is the request's block table from block 0 or, with several
    caches, a list with one table for each. A caller's mistake raises `ValueError` before anything moves; the store's
    faults never raise. Once a call has returned or its future is done, nothing touches the engine's memory.
    """

    def __init__(
        self, model: ModelIdentity, caches: Sequence[PagedCache], layouts: Sequence[Layout], settings: Settings
    ) -> None:
        self._settings, self._caches, self._layouts = settings, caches, layouts
        self.switch_model(model)
        if settings.lock_file:
            engine_lock.check(settings.lock_file)
        self._pid, self._closed, self._lock = os.getpid(), False, threading.Lock()
        self._warnings = Warnings()
        self._metrics = Metrics()
        self._mover = Mover(settings.threads, settings.lock_file)
        self._tiers = open_tiers(settings, self._mover, self._metrics)
        self._plans = Plans(self._tiers, self._metrics)
        self._calls = Calls(self._tiers, self._on_drop)
        atexit.register(self.close)

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._settings

    @property
    def metrics(self) -> CollectorRegistry:
        """This connector's Prometheus metrics. Serve the registry, or register it in another."""
        return self._metrics.registry

    def switch_model(self, model: ModelIdentity) -> None:
        """Use new weights for every later call. Calls in flight stay with the old ones."""
        if not isinstance(model, ModelIdentity):
            raise ValueError(f"model must be a ModelIdentity, such as from ModelIdentity.from_pretrained: {model!r}")
        namespace, version = self._settings.namespace, self._settings.weights_version
        self._scopes = [Scope(namespace, model, version, layout) for layout in self._layouts]

    def lookup(self, prefix: Prefix, *, start: int = 0, limit: int | None = None) -> int:
        """Return how many blocks from `start` on every group on every shard can restore. The load decides, though.

        The cut goes no further than block `limit`. Pass that rather than shortening the answer: with a window
        group, five blocks can be restorable when four are not.
        """
        return self._lookup(prefix, start, limit).result()

    def lookup_async(self, prefix: Prefix, *, start: int = 0, limit: int | None = None) -> Future[int]:
        """Start a `lookup`, waiting for nothing."""
        return self._lookup(prefix, start, limit).future

    def load(self, prefix: Prefix, block_ids: Any, start: int = 0) -> Transfer:
        """Fill the blocks from `start` on, verifying every byte. Those past the run hold nothing usable."""
        return self._load(prefix, block_ids, start).result()

    def load_async(self, prefix: Prefix, block_ids: Any, start: int = 0) -> Future[Transfer]:
        """Start a `load`. Leave the blocks alone until the future is done, and do not block in its callbacks."""
        return self._load(prefix, block_ids, start).future

    def save(self, prefix: Prefix, block_ids: Any, start: int = 0) -> Transfer:
        """Store the blocks from `start` on. Those in the result can be read by every other client."""
        return self._save(prefix, block_ids, start).result()

    def save_async(self, prefix: Prefix, block_ids: Any, start: int = 0) -> Future[Transfer]:
        """Start a `save`. The blocks must not change until the future is done."""
        return self._save(prefix, block_ids, start).future

    def prefetch(self, prefix: Prefix) -> Prefetch:
        """Say that a request is queued, so that the store can bring its blocks closer. Waits for nothing."""
        span = self._span(prefix, 0, None, aligned=False)
        return Prefetch(self._start("prefetch", self._plans.prefetch(span)).abandon)

    def wait_for(self, prefix: Prefix, timeout: float) -> int:
        """Wait up to `timeout` seconds for another instance to save all of `prefix`, and return the blocks stored."""
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, not {timeout!r}")
        deadline, pause = time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2), 0.001
        found: int | None = None
        while True:
            span = self._span(prefix, 0, None, aligned=False)
            call = self._start("lookup", self._plans.lookup(span, counted=False))
            if found is not None and not call.finishes_by(deadline):
                call.abandon()
                return found
            found, left = call.result(), deadline - time.monotonic()
            if found == span.end or left <= 0:
                return found
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_POLL)

    def close(self) -> None:
        """Finish the calls in flight, write out what waits for the disk, and release the backend."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        try:
            self._calls.close()
        finally:
            for tier in self._tiers:
                tier.close()
            self._mover.close()

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lookup(self, prefix: Prefix, start: int, limit: int | None) -> Call[int]:
        span = self._span(prefix, start, limit, aligned=True)
        return self._start("lookup", self._plans.lookup(span))

    def _load(self, prefix: Prefix, block_ids: Any, start: int) -> Call[Transfer]:
        span = self._span(prefix, start, None, aligned=True, tables=self._tables(block_ids))
        return self._start("load", self._plans.load(span))

    def _save(self, prefix: Prefix, block_ids: Any, start: int) -> Call[Transfer]:
        if isinstance(prefix, Prefix) and not self._settings.cache_output:
            prefix = prefix._without_output()
        span = self._span(prefix, start, None, aligned=False, tables=self._tables(block_ids))
        return self._start("save", self._plans.save(span))

    def _tables(self, block_ids: Any) -> Sequence[Any]:
        if not self._caches:
            raise ValueError("this connector was given layouts alone, so it can only look up")
        if len(self._caches) == 1:
            nested = isinstance(block_ids, list | tuple) and len(block_ids) == 1 and np.ndim(block_ids[0]) == 1
            return block_ids if nested else [block_ids]
        if not isinstance(block_ids, list | tuple) or len(block_ids) != len(self._caches):
            raise ValueError(f"block_ids must be a list of {len(self._caches)} block tables, one for each cache")
        return block_ids

    def _span(
        self, prefix: Prefix, start: int, limit: int | None, *, aligned: bool, tables: Sequence[Any] = ()
    ) -> Span:
        """Check a call's arguments, and make a part for each shard or, given `tables`, for each cache held here."""
        step = groups.alignment(self._layouts, prefix)
        start = whole_number("start", start)
        if aligned and start % step:
            raise ValueError(f"start must fall between two blocks of every group: a multiple of {step}, not {start}")
        last = len(prefix.keys) if limit is None else min(len(prefix.keys), whole_number("limit", limit))
        last = last // step * step if aligned else last
        parts = []
        for number, scope in enumerate(self._scopes[: len(tables) or None]):
            ratio = scope.layout.block_size // prefix.block_size
            part = Part(scope, prefix, np.arange(last // ratio) >= start // ratio)
            if tables:
                part.cache = self._caches[number]
                part.table = groups.block_table(tables[number], part.cache, start // ratio, last // ratio)
                part.wanted &= part.table != HOLE
            parts.append(part)
        return Span(parts, start, max(start, last // step * step), step)

    def _start(self, verb: Verb, plan: Plan[_T]) -> Call[_T]:
        if os.getpid() != self._pid:
            raise ValueError("a connector does not survive a fork: call connect again in the child process")
        seconds = max(tier.time_limit(verb) for tier in self._tiers)
        with self._lock:
            if self._closed:
                raise ValueError("this connector is closed")
            return self._calls.start(plan, seconds)

    def _on_drop(self, verb: Verb) -> None:
        if verb == "save":
            self._metrics.dropped.inc()
        self._warnings.warn(verb, f"the store is not keeping up, so a {verb} was dropped")
