"""Defines `connect` and `Connector`, through which an engine looks up, loads and saves blocks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry

from kvconnector.backend import block_table, places
from kvconnector.backend.group_job import GroupJob, Hint
from kvconnector.backend.result import Transfer
from kvconnector.base.errors import whole_number
from kvconnector.base.switch_interval import short_interval
from kvconnector.diagnose import near_miss
from kvconnector.diagnose.start_up import StartUpLine
from kvconnector.dispatch import cuts
from kvconnector.dispatch.model_scopes import ModelScopes
from kvconnector.dispatch.runner import Call, Session
from kvconnector.dispatch.span import Span
from kvconnector.dispatch.watch.follower import Watch
from kvconnector.engine import Change
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout
from kvconnector.keys.prefix import Prefix
from kvconnector.memory.cache import PagedCache
from kvconnector.recording import request_trace
from kvconnector.recording.calls import CallTrace
from kvconnector.settings import Settings

Caches = PagedCache | Layout | Sequence[PagedCache | Layout]
_LONGEST_POLL = 0.05
_LARGE_SAVE = 32 << 20  # bytes; from a GPU, waiting for the GIL would take longer than such a copy


def connect(model: ModelIdentity, cache: Caches, **settings: Any) -> Connector:
    """Read the settings, warm up the backends and the GPU, and return a `Connector` for `model`.

    `cache` is this process's `PagedCache`, or a list with one for each cache group. A `Layout` in its place, or in the
    list, stands for a shard that another process holds, and that a lookup must also find. `settings` are the KVC_*
    variables in lower case without the prefix, and override them.

    Raises `ConfigError` for a bad setting, `BackendUnavailable` if no backend opens, and `ValueError` for a bad
    argument.
    """
    caches, layouts = _split(cache)
    _check_model(model)
    with (line := StartUpLine()).connecting():
        session = Session(Settings.load(**settings), lookup_only=not caches)
        if request_trace.is_on(session.settings):
            session.trace = CallTrace(session.settings, layouts, lookup_only=not caches)
        connector = Connector(session, model, caches, layouts, owns_session=True)
        for each in caches:
            session.mover.warm_up(each)
        scopes = connector._model_scopes.scopes() if model._is_settled else None
        own = scopes.full[: len(caches) or 1] if scopes and scopes.is_identified else ()
        line.log(session.operations.tiers, session.settings.namespace, model, own)
        if scopes and own:
            if sampled := scopes.sampled_for(None):
                session.start("lookup", session.operations.adopt(sampled)).result()
            near_miss.log_near_misses(session.settings, session.operations.tiers, scopes.full, scopes.sampled)
    return connector


def _check_model(model: ModelIdentity) -> None:
    if not isinstance(model, ModelIdentity):
        raise ValueError(f"model must be a ModelIdentity, such as from ModelIdentity.from_pretrained, not {model!r}")


def _split(cache: Caches) -> tuple[list[PagedCache], list[Layout]]:
    """Return the caches that this process holds, and all layouts, beginning with the layouts of those caches."""
    given = list(cache) if isinstance(cache, list | tuple) else [cache]
    if not given or not all(isinstance(item, PagedCache | Layout) for item in given):
        raise ValueError("cache must be a PagedCache or a Layout, or a list of them: see PagedCache.from_tensors")
    caches = [item for item in given if isinstance(item, PagedCache)]
    if len({item.layout for item in caches}) < len(caches):
        raise ValueError("two caches have the same layout and would share keys: give each its own group or shard")
    layouts = [item.layout for item in caches] + [item for item in given if isinstance(item, Layout)]
    return caches, list(dict.fromkeys(layouts))


class Prefetch:
    """A handle on the prefetch for a queued request. `Connector.prefetch` returns it."""

    def __init__(self, withdraw: Callable[[], None]) -> None:
        self._withdraw = withdraw

    def withdraw(self) -> None:
        """End the prefetch, because its request has ended. Calling this twice is harmless."""
        self._withdraw()


class Connector:
    """Moves blocks between an engine's KV cache and the backends. `connect` creates it, and threads may share it.

    `start`, `limit` and results count blocks of the prefix. `block_ids` is the request's block table from block 0 or,
    with several caches, a list with one table for each. `timeout` replaces KVC_TIMEOUT for one call.

    A bad argument raises `ValueError` before anything is copied. A fault in the store never raises, but shortens the
    result. Once a call has returned or its future is done, nothing touches the engine's memory. On a GPU, a load or a
    save runs after the work that is already queued on the calling thread's current stream.
    """

    def __init__(
        self,
        session: Session,
        model: ModelIdentity,
        caches: list[PagedCache],
        layouts: list[Layout],
        *,
        owns_session: bool,
    ) -> None:
        self._session, self._caches, self._layouts, self._owns_session = session, caches, layouts, owns_session
        self.switch_model(model)

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._session.settings

    @property
    def metrics(self) -> CollectorRegistry:
        """This connector's Prometheus metrics. Serve the registry, or register it in another."""
        return self._session.metrics.registry

    def switch_model(self, model: ModelIdentity) -> None:
        """Use the identity `model` for every later call. Calls in flight keep the old one."""
        _check_model(model)
        self._model_scopes = ModelScopes(model, self._layouts, self._session.settings, self._session.warnings)

    def with_cache(self, cache: Caches, model: ModelIdentity | None = None) -> Connector:
        """Return a connector for another `cache` or `model` that shares this one's backends, threads and metrics.

        Nothing is opened, so this is cheap. The new connector is closed with this one, and its own `close` does
        nothing.
        """
        return Connector(self._session, model or self._model_scopes.model, *_split(cache), owns_session=False)

    def lookup(self, prefix: Prefix, *, start: int = 0, limit: int | None = None, timeout: float | None = None) -> int:
        """Return how many blocks of `prefix`, from `start` on, every cache group on every shard can restore.

        A later load may get fewer, as blocks can be evicted or damaged. The result ends at or before block `limit`.
        Pass `limit` instead of shortening the result: with a window group, five blocks can be restorable when four are
        not.
        """
        return self._lookup(prefix, start, limit, timeout).result()

    def lookup_async(
        self, prefix: Prefix, *, start: int = 0, limit: int | None = None, timeout: float | None = None
    ) -> Future[int]:
        """Start a `lookup`, and return a future of its result at once."""
        return self._lookup(prefix, start, limit, timeout).future

    def locate_async(
        self, prefix: Prefix, *, start: int = 0, limit: int | None = None, timeout: float | None = None
    ) -> Future[Transfer]:
        """Start a `lookup` that also says which tiers hold the blocks, from which to estimate a load's time."""
        span = self._span(prefix, start, limit, aligned=True)
        self._trace("lookup", span)
        return self._session.start("lookup", self._session.operations.locate(span), timeout).future

    def stored(self, prefix: Prefix, *, timeout: float | None = None) -> list[bool]:
        """Say for each block whether every shard has it. Only a group with a window is searched past a gap."""
        span = self._span(prefix, 0, None, aligned=True)
        for job in span.jobs:
            job.is_exact = True
        operation = self._session.operations.lookup(span, counted=False, stops_early=False)
        self._session.start("lookup", operation, timeout).result()
        found = np.all([places.as_mask(job.done(), job.length).repeat(job.ratio) for job in span.jobs], axis=0).tolist()
        return [*found, *[False] * (len(prefix.keys) - len(found))]

    def load(self, prefix: Prefix, block_ids: Any, start: int = 0, *, timeout: float | None = None) -> Transfer:
        """Copy the stored blocks of `prefix` from `start` on into `block_ids`, verifying every byte.

        Returns how many consecutive blocks were loaded. The engine's blocks after those hold nothing usable.
        """
        with short_interval.held():
            return self._load(prefix, block_ids, start, timeout).result()

    def load_async(
        self, prefix: Prefix, block_ids: Any, start: int = 0, *, timeout: float | None = None
    ) -> Future[Transfer]:
        """Start a `load`, and return its future. Leave the blocks alone until it is done. Callbacks must not block."""
        with short_interval.held():
            short_interval.hold(future := self._load(prefix, block_ids, start, timeout).future)
        future.add_done_callback(short_interval.release)
        return future

    def save(
        self,
        prefix: Prefix,
        block_ids: Any,
        start: int = 0,
        *,
        timeout: float | None = None,
        audit: bool = False,
        awaited: bool = False,
    ) -> Transfer:
        """Store the blocks of `prefix` from `start` on, reading them from `block_ids`.

        Returns how many consecutive blocks every other client of some tier can now read. A slow shared tier behind that
        one gets them in the background. Pass `audit` for blocks that the engine has computed although they were stored.
        They are compared with the stored ones first, and replace them if any differs by more than rounding explains.
        Pass `awaited` if a decode instance is waiting for the blocks, so that every tier is written before this
        returns, and keeps them until they are loaded. With KVC_ROLE=prefill every save is awaited.
        """
        return self._save(prefix, block_ids, start, timeout, audit, awaited).result()

    def save_async(
        self,
        prefix: Prefix,
        block_ids: Any,
        start: int = 0,
        *,
        timeout: float | None = None,
        audit: bool = False,
        awaited: bool = False,
    ) -> Future[Transfer]:
        """Start a `save`, and return its future. The blocks must not change until that is done."""
        return self._save(prefix, block_ids, start, timeout, audit, awaited).future

    def prefetch(self, prefix: Prefix) -> Prefetch:
        """Say that a request for `prefix` is queued, so that the store can move its blocks to a faster tier.

        Returns at once. The store keeps the blocks there until the request is loaded, the returned `Prefetch` is
        withdrawn, or KVC_PREFETCH_TIMEOUT has passed.
        """
        span = self._span(prefix, 0, None, aligned=False)
        hint = Hint(span.jobs[0].scope, sum(job.token_bytes for job in span.jobs if not job.window_blocks))
        for job in span.jobs:
            job.hint = hint
        call = self._session.start("prefetch", self._session.operations.prefetch(span))

        def withdraw() -> None:
            call.end_by(0)
            with suppress(InvalidStateError):
                hint.withdrawn.set_result(None)

        return Prefetch(withdraw)

    def wait_for(self, prefix: Prefix, timeout: float) -> int:
        """Wait up to `timeout` seconds for another instance to save all of `prefix`, and return the blocks stored."""
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, not {timeout!r}")
        deadline, pause = time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2), 0.001
        found: int | None = None
        while True:
            span = self._span(prefix, 0, None, aligned=False)
            call = self._session.start("lookup", self._session.operations.lookup(span, counted=False))
            if found is not None and not call.end_by(deadline):
                return found
            found, left = call.result(), deadline - time.monotonic()
            if found == span.end or left <= 0:
                return found
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_POLL)

    def watch(self, report: Callable[[Sequence[Change]], None]) -> Watch:
        """Start a `Watch`, which calls `report` on a thread of its own when a tier gains or loses followed blocks.

        It sees what any process does to the tiers of `local`, and no other backend. It follows the cache groups that
        have no window, in blocks of the first one's size, and leaves out those of another size. A block is reported as
        stored in a tier only once until it is reported as removed, and only after the blocks before it. All are
        reported as removed when the model changes, and when the watch or the connector is closed.
        """
        return self._session.watch(lambda: self._model_scopes, report)

    def clear(self) -> bool:
        """Erase every model's blocks in this namespace, and end the saves in flight. False if any backend could not."""
        return self._session.clear()

    def close(self, *, timeout: float | None = None) -> None:
        """Finish the calls in flight, write blocks to the disk and the shared tiers, and close the backends.

        Takes at most `timeout` seconds, by default KVC_TIMEOUT or 2 s, whichever is longer. Calls that are still
        running halfway end with the reason `timeout`. Blocks that there is no time to write back stay in DRAM, and the
        next process writes them.
        """
        if self._owns_session:
            self._session.close(timeout)

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lookup(self, prefix: Prefix, start: int, limit: int | None, timeout: float | None) -> Call[int]:
        span = self._span(prefix, start, limit, aligned=True)
        self._trace("lookup", span)
        return self._session.start("lookup", self._session.operations.lookup(span), timeout)

    def _load(self, prefix: Prefix, block_ids: Any, start: int, timeout: float | None) -> Call[Transfer]:
        span = self._span(prefix, start, None, aligned=True, tables=self._tables(block_ids))
        self._trace("load", span)
        return self._session.start("load", self._session.operations.load(span), timeout)

    def _save(
        self,
        prefix: Prefix,
        block_ids: Any,
        start: int,
        timeout: float | None,
        audit: bool = False,
        awaited: bool = False,
    ) -> Call[Transfer]:
        if isinstance(prefix, Prefix):
            if not self._session.settings.cache_output:
                prefix = prefix._within(prefix._prompt_length)
            if limits := prefix._limits:  # the rest are for reading, which copying to a later tier does too
                prefix = prefix._within(limits.max_offload_tokens)._with_limits(None)
        span = self._span(prefix, start, None, aligned=False, tables=self._tables(block_ids))
        self._trace("save", span)
        if awaited or self._session.settings.role == "prefill":
            for job in span.jobs:
                job.awaited = True
        # Comparing gets half of the time, so that the rest is left for replacing.
        seconds = (timeout if isinstance(timeout, int | float) else self.settings.timeout) / 2 if audit else 0
        call = self._session.start("save", self._session.operations.save(span, seconds), timeout)
        on_gpu = [job for job in span.jobs if job.ready]
        if on_gpu and sum(job.wanted.bit_count() * job.scope.layout.block_bytes for job in on_gpu) >= _LARGE_SAVE:
            short_interval.hold(call.future)
            call.future.add_done_callback(short_interval.release)
        return call

    def _trace(self, verb: str, span: Span) -> None:
        if self._session.trace and span.is_identified:
            self._session.trace.note(verb, span.jobs[0].scope, span.jobs[0].prefix, span.start)

    def _tables(self, block_ids: Any) -> Sequence[Any]:
        if not self._caches:
            raise ValueError("this connector was given layouts alone, so it can only look up")
        if len(self._caches) == 1:
            nested = isinstance(block_ids, list | tuple) and len(block_ids) == 1 and block_table.is_table(block_ids[0])
            return block_ids if nested else [block_ids]
        if not isinstance(block_ids, list | tuple) or len(block_ids) != len(self._caches):
            raise ValueError(f"block_ids must be a list of {len(self._caches)} block tables, one for each cache")
        return block_ids

    def _span(
        self, prefix: Prefix, start: int, limit: int | None, *, aligned: bool, tables: Sequence[Any] = ()
    ) -> Span:
        """Check a call's arguments, and make a job for each shard or, given `tables`, for each cache held here."""
        step = cuts.alignment(self._layouts, prefix)
        start = whole_number("start", start)
        if aligned and start % step:
            raise ValueError(f"start must fall between two blocks of every group: a multiple of {step}, not {start}")
        start = min(start, -(-len(prefix.keys) // step) * step)
        last = len(prefix.keys) if limit is None else min(len(prefix.keys), whole_number("limit", limit))
        if prefix._limits and prefix._limits.max_load_tokens is not None:
            last = min(last, start + prefix._limits.max_load_tokens // prefix.block_size)
        last = last // step * step if aligned else last
        jobs, scopes = [], self._model_scopes.scopes()
        for number, scope in enumerate(scopes.full[: len(tables) or None]):
            ratio = scope.layout.block_size // prefix.block_size
            first, end = start // ratio, last // ratio
            job = GroupJob(scope, prefix, end, places.between(first, end), start=min(first, end))
            if tables:
                job.cache = self._caches[number] = self._caches[number]._followed()
                job.table, holes = block_table.read(tables[number], job.cache, first, end)
                job.wanted &= ~holes
                job.ready = job.cache._device.runtime.mark() if job.cache._device else None
            jobs.append(job)
        return Span(
            jobs, start, max(start, last // step * step), step, scopes.sampled_for(prefix), scopes.is_identified
        )
