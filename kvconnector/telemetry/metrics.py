"""One connector's Prometheus metrics."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """The counters of one connector. Labels are operations, reasons and tier names, and never text from a user.

    A metric with labels is a function of their values, which remembers its results: `labels` is slow.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry(auto_describe=True)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvconnector_{name}", meaning, labels, registry=self.registry)

        def labelled(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(counter(name, meaning, *labels).labels)

        self.asked = counter("tokens_asked", "Tokens that lookups asked for")
        self.matched = counter("tokens_matched", "Tokens that lookups found")
        self.loaded = labelled("tokens_loaded", "Tokens loaded and verified", "tier")
        self.reused = labelled("tokens_reused", "Loaded tokens that the engine may skip, after any roll-back", "tier")
        self.saved = labelled("tokens_saved", "Tokens that saves wrote or found stored", "tier")
        self.bytes = labelled("bytes", "Bytes of the blocks that were loaded or saved", "operation")
        self.cut_short = labelled("cut_short", "Calls that stopped before their last block", "operation", "reason")
        self.dropped = counter("saves_dropped", "Saves refused because their queue was full")
        self.faults = labelled("backend_faults", "Errors, timeouts and corrupt reads", "backend", "kind")
        self.audited = counter("audit_blocks", "Stored blocks that were compared with freshly computed ones")
        self.mismatched = counter("audit_mismatches", "Audited blocks that differed by more than the tolerance")
        self.breaker = Gauge(
            "kvconnector_breaker_open", "1 while a backend is being left alone", ["backend"], registry=self.registry
        )
        self.backlog = Gauge(
            "kvconnector_backlog_bytes",
            "Blocks yet to be copied to a backend",
            ["backend"],
            registry=self.registry,
        )
        self.backlog_dropped = labelled(
            "backlog_dropped_bytes", "Blocks that were never copied to a backend", "backend"
        )
        self.gpu_path = Gauge(
            "kvconnector_gpu_path", "1 for the copy path that a GPU uses", ["device", "path"], registry=self.registry
        )
        self.gpu_registered = Gauge(
            "kvconnector_gpu_registered_bytes", "DRAM that a GPU can copy directly", ["device"], registry=self.registry
        )
        seconds = Histogram(
            "kvconnector_call_seconds",
            "Time from a call to its result",
            ["operation"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self.seconds: Callable[[str], Histogram] = cache(seconds.labels)
