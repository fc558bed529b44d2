"""Carries the counts of the scheduler and the workers to vLLM's /metrics endpoint."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.common.extra_config import given_settings
from kvconnector_vllm.common.store_metrics import StoreMirror

# The scheduler side counts tokens, once for each request. The core's own counters would count them again for each shard
# and each repeated lookup.
_TOKENS = {
    "tokens_asked": ("Tokens that the store could have supplied", ()),
    "tokens_matched": ("Tokens that lookups found", ()),
    "tokens_declined": ("Tokens that were found, but would have taken longer to load than to compute", ()),
    "tokens_loaded": ("Tokens that every worker loaded and verified, and the engine skipped", ("tier",)),
    "tokens_saved": ("Tokens that every worker wrote or found stored", ("tier",)),
    "prefill_saved_seconds": ("A low estimate of the time that computing the loaded tokens would have taken", ()),
}
_FROM_CORE = {
    "bytes": ("Bytes of the blocks that were loaded or saved", ("operation",)),
    "cut_short": ("Calls that stopped before their last block", ("operation", "reason")),
    "saves_dropped": ("Saves given up because the store was not keeping up", ()),
    "audit_blocks": ("Stored blocks that were compared with freshly computed ones", ()),
    "audit_mismatches": ("Audited blocks that differed by more than the tolerance", ()),
    "backlog_dropped_bytes": ("Blocks that were never copied to a later backend", ("backend",)),
    "backend_faults": ("Errors, timeouts and corrupt reads", ("backend", "kind")),
}
# Each rank reports its own.
_GAUGES = {
    "backlog_bytes": ("Blocks that a rank has yet to copy to a later backend", ("backend",)),
    "gpu_path": ("1 for the path on which a rank copies to and from its GPU", ("device", "path")),
    "gpu_registered_bytes": ("Bytes of the store's DRAM that a rank's GPU can copy directly", ("device",)),
}
_COUNTERS = _TOKENS | _FROM_CORE
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_PREFIX = "vllm:kvconnector_"
_READ_EVERY = 1.0
_T = TypeVar("_T")


@dataclass
class Stats(KVConnectorStats):
    """The events since the last report, as rows of `[name, label values, number]` that msgpack can serialise."""

    @property
    def rows(self) -> list[Any]:
        return list(self.data.get("rows", ()))

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data.get("rows")

    def aggregate(self, other: Stats) -> Stats:
        self.data.setdefault("rows", []).extend(other.rows)
        return self

    def reduce(self) -> dict[str, float]:
        """Sum the counts for vLLM's periodic log line. A lookup that ends in a miss is no fault, and is left out."""
        totals: defaultdict[str, float] = defaultdict(int)
        for name, labels, number in self.rows:
            if name == "bytes":
                totals["bytes_loaded" if labels[0] == "load" else "bytes_saved"] += int(number)
            elif name == "cut_short" and list(labels) != ["lookup", "miss"]:
                totals[f"{labels[0]}s_cut_short_{labels[1]}"] += int(number)
            elif name == "prefill_saved_seconds":
                totals[name] = round(totals[name] + number, 3)
            elif name in _COUNTERS and name != "cut_short":
                totals[name] += int(number)
        return dict(totals)


class EventBuffer:
    """Collects one process's events until vLLM asks for them. `process` is a worker's rank, or "scheduler"."""

    def __init__(self, process: str) -> None:
        self._process = process
        self._rows: deque[Any] = deque()
        self._reported: dict[tuple[str, ...], float] = {}
        self._read_at = 0.0
        self._is_behind = False  # events were sent without the core's counts that go with them

    def add(self, name: str, number: float, *labels: str) -> None:
        """Record a count or a duration for the metric `name`. Any thread may call this."""
        if number > 0:
            self._rows.append([name, list(labels), number])

    def timed(self, operation: str, future: Future[_T]) -> Future[_T]:
        """Record the time from now until `future` is done, and return `future`."""
        began = time.monotonic()
        future.add_done_callback(lambda _: self.add("call_seconds", time.monotonic() - began, operation))
        return future

    def take(self, store: kvc.Connector | None, *, at_once: bool) -> Stats | None:
        """Return the events that have not been returned yet, or None.

        Gathering and sending them is too slow for every step, so it is done once a second. Pass `at_once` if the engine
        may take no further step.
        """
        now = time.monotonic()
        if now - self._read_at < _READ_EVERY and not (at_once and (self._rows or self._is_behind)):
            return None
        if store:
            self._read(store)
        stats = self.take_own()
        self._read_at, self._is_behind = now, False
        return stats

    def take_own(self) -> Stats | None:
        """Return the events so far without reading the core's metrics, which is the slow part."""
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        self._is_behind |= bool(rows)
        return Stats({"rows": rows}) if rows else None

    def _read(self, store: kvc.Connector) -> None:
        for family in store.metrics.collect():
            name = family.name.removeprefix("kvconnector_")
            for sample in family.samples:
                if name == "breaker_open" or name in _GAUGES:
                    labels = _GAUGES[name][1] if name in _GAUGES else ("backend",)
                    key: tuple[str, ...] = (name, *(sample.labels[label] for label in labels), self._process)
                    if self._reported.get(key) != sample.value:
                        self._rows.append([name, list(key[1:]), sample.value])
                elif name in _FROM_CORE and sample.name.endswith("_total"):
                    key = (name, *(sample.labels[label] for label in _FROM_CORE[name][1]))
                    self.add(name, sample.value - self._reported.get(key, 0), *key[1:])
                else:
                    continue
                self._reported[key] = sample.value


class Exporter(KVConnectorPromMetrics):
    """Turns the rows into Prometheus metrics in the API server.

    Their names begin with `vllm:`, because vLLM unregisters only such metrics.
    """

    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, engines)

        def make(kind: Any, name: str, meaning: str, own: tuple[str, ...], **options: Any) -> Any:
            return kind(name=_PREFIX + name, documentation=meaning, labelnames=[*labels, *own], **options)

        self._counters = {name: make(self._counter_cls, name, *described) for name, described in _COUNTERS.items()}
        self._seconds = make(
            self._histogram_cls, "call_seconds", "Time from a call to its result", ("operation",), buckets=_BUCKETS
        )
        self._breaker = make(
            self._gauge_cls,
            "breaker_open",
            "1 while a backend's circuit breaker is open in some process",
            ("backend",),
            multiprocess_mode="mostrecent",
        )
        self._gauges = {
            name: make(self._gauge_cls, name, meaning, (*own, "rank"), multiprocess_mode="mostrecent")
            for name, (meaning, own) in _GAUGES.items()
        }
        self._breakers: defaultdict[tuple[int, str], dict[str, float]] = defaultdict(dict)
        for name in (name for name, (_, own) in _COUNTERS.items() if not own):
            for values in engines.values():
                self._counters[name].labels(*values)
        # The counters of several API servers are added up, so only one of them reads the stores.
        if config.parallel_config._api_process_rank <= 0:
            self._stores = self._mirror_stores(Settings.load(**given_settings(config)), labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, labels, number in transfer_stats_data.get("rows", ()):
            if name == "call_seconds":
                self._seconds.labels(*engine, *labels).observe(number)
            elif name == "breaker_open":
                backend, process = labels
                states = self._breakers[engine_idx, backend]
                states[process] = number
                self._breaker.labels(*engine, backend).set(max(states.values()))
            elif name in _GAUGES:
                self._gauges[name].labels(*engine, *labels).set(number)
                if name == "backlog_bytes":  # `rate` misses the first drop unless the counter was there before it
                    self._counters["backlog_dropped_bytes"].labels(*engine, labels[0])
            else:
                self._counters[name].labels(*engine, *labels).inc(number)

    def _mirror_stores(self, settings: Settings, labels: list[str]) -> StoreMirror:
        """The engines of one server share its stores, so these metrics have no label `engine`."""
        shared = dict(zip(labels, next(iter(self.per_engine_labelvalues.values())), strict=True))
        shared.pop("engine", None)
        gauge = partial(self._gauge_cls, multiprocess_mode="mostrecent")
        kinds = {"gauge": gauge, "counter": self._counter_cls, "histogram": self._histogram_cls}

        def make(kind: str, name: str, meaning: str, own: tuple[str, ...], **options: Any) -> Any:
            return kinds[kind](name=_PREFIX + name, documentation=meaning, labelnames=[*shared, *own], **options)

        return StoreMirror(settings, make, list(shared.values()))
