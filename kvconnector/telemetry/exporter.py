"""Serves a process's metrics at KVC_METRICS_ADDRESS, summed over its connectors."""

import errno
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Metric, MetricsHandler

from kvconnector.base.threads import start_thread
from kvconnector.telemetry.logs import logger, printable

_PORTS = 64  # tried in turn, as each process of a node needs its own

_Collect = Callable[[], Iterable[Metric]]
_Totals = dict[tuple[str, str, str], dict[tuple[str, tuple[tuple[str, str], ...]], float]]


class _Sum:
    """Adds up the connectors' metrics. A closed connector stays in the sum, since a drop would look like a restart.

    The stores' metrics already cover every connector, so they are taken from the newest open one alone.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.live: dict[CollectorRegistry, _Collect] = {}
        self.retired: _Totals = {}

    def collect(self) -> Iterable[Metric]:
        with self.lock:
            totals = {family: dict(samples) for family, samples in self.retired.items()}
            for registry in self.live:
                _add(totals, registry.collect())
            of_stores = next(reversed(self.live.values()), None)
        if of_stores:  # without the lock, as this may wait
            yield from of_stores()
        for family, samples in totals.items():
            metric = Metric(*family)
            for (name, labels), value in samples.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


class _Handler(MetricsHandler):
    timeout = 10  # a client that sends nothing must not keep its thread


class _Server(socketserver.ThreadingTCPServer):
    """`http.server`'s own class looks up the host's name, which can take seconds."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, summed: _Sum) -> None:
        registry = CollectorRegistry()
        registry.register(summed)
        self.summed = summed
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler.factory(registry))

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("a request for the metrics failed", exc_info=True)


_lock = threading.Lock()
_servers: dict[str, _Server] = {}


def serve(registry: CollectorRegistry, of_stores: _Collect, address: str) -> None:
    """Add a connector's metrics to those served at `address` until the process ends. A failure is only logged."""
    with _lock:
        if server := _servers.get(address) or _listen(address):
            _servers[address] = server
            with server.summed.lock:
                server.summed.live[registry] = of_stores


def retire(registry: CollectorRegistry) -> None:
    """Stop reading a closed connector's registry, but keep its counts in the totals."""
    for summed in [server.summed for server in list(_servers.values())]:
        with summed.lock:
            if registry in summed.live:
                del summed.live[registry]
                _add(summed.retired, (metric for metric in registry.collect() if metric.type != "gauge"))


def _listen(address: str) -> _Server | None:
    host, _, first = address.rpartition(":")
    ports = range(int(first), min(int(first) + _PORTS, 1 << 16))
    problem = f"ports {ports[0]} to {ports[-1]} are all taken"
    for port in ports:
        try:
            server = _Server(host.strip("[]"), port, _Sum())
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            problem = str(error)
            break
        if start_thread("metrics", lambda: server.serve_forever(poll_interval=60)):  # noqa: B023 - the loop ends here
            logger.info("serving metrics at http://%s:%d/metrics", host, port)
            return server
        server.server_close()
        problem = "no thread can be started"
        break
    logger.warning("metrics are not served at %s (%s): change KVC_METRICS_ADDRESS", address, printable(problem))
    return None


def _add(totals: _Totals, metrics: Iterable[Metric]) -> None:
    for metric in metrics:
        samples = totals.setdefault((metric.name, metric.documentation, metric.type), {})
        for sample in metric.samples:
            if not sample.name.endswith("_created"):
                key = sample.name, tuple(sample.labels.items())
                earlier = samples.get(key, 0.0)
                samples[key] = max(earlier, sample.value) if metric.type == "gauge" else earlier + sample.value


def _let_go_in_child() -> None:
    """A forked child would keep its parent's port taken, and answer nothing on it."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].socket.close()


os.register_at_fork(after_in_child=_let_go_in_child)
