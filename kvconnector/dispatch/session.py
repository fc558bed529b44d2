"""Owns the open backends and the threads that call them, from `connect` to `close`."""

import atexit
import os
import threading
from typing import TypeVar

from kvconnector.backend.request import Verb
from kvconnector.dispatch.catalog import CatalogWriter
from kvconnector.dispatch.guarded_backend import open_tiers
from kvconnector.dispatch.operations import Operations
from kvconnector.dispatch.runner import Call, Operation, Runner
from kvconnector.memory import engine_lock
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings
from kvconnector.telemetry import exporter
from kvconnector.telemetry.logs import Warnings
from kvconnector.telemetry.metrics import Metrics

_T = TypeVar("_T")


class Session:
    """The state that a connector shares with those made by its `with_cache`. It knows no model and no KV cache."""

    def __init__(self, settings: Settings, lookup_only: bool) -> None:
        if settings.lock_file:
            engine_lock.check(settings.lock_file)
        self.settings = settings
        self.metrics = Metrics()
        self._pid, self._closed, self._lock = os.getpid(), False, threading.Lock()
        self.warnings = Warnings()
        self._mover = Mover(settings.threads, settings.lock_file)
        self._tiers = open_tiers(settings, self._mover, self.metrics, lookup_only)
        self._runner = Runner(self._tiers, self._on_drop)
        self.catalogs = {
            tier: CatalogWriter(tier, settings.timeout) for tier in self._tiers if not tier.backend_class.lists_scopes
        }
        self.operations = Operations(self._tiers, self.metrics, self._mover, self.catalogs)
        if settings.metrics_address:
            exporter.serve(self.metrics.registry, settings.metrics_address)
        atexit.register(self.close)

    def start(self, verb: Verb, operation: Operation[_T], timeout: float | None = None) -> Call[_T]:
        """Start `operation`, with `timeout` seconds or else the longest timeout that any backend has for `verb`.

        Raises `ValueError` for a bad timeout, after `close`, and in a forked process.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 86400):
            raise ValueError(f"timeout must be more than 0 and at most 86400 seconds, not {timeout!r}")
        seconds = timeout or max(tier.time_limit(verb) for tier in self._tiers)
        self._check_usable()  # before the lock, which a fork may have copied while it was held
        with self._lock:
            self._check_usable()
            return self._runner.start(operation, seconds, timeout)

    def clear(self) -> bool:
        self._check_usable()
        for catalog in self.catalogs.values():
            catalog.settle()  # or an entry could arrive after the store has been cleared
        cleared = [tier.clear() for tier in self._tiers]
        for catalog in self.catalogs.values():
            catalog.forget()
        return all(cleared)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        try:
            self._runner.close()
            for catalog in self.catalogs.values():
                catalog.close()
        finally:
            for tier in self._tiers:
                tier.close()
            self._mover.close()
            exporter.retire(self.metrics.registry)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise ValueError("a connector does not survive a fork: call connect again in the child process")
        if self._closed:
            raise ValueError("this connector is closed")

    def _on_drop(self, verb: Verb) -> None:
        if verb == "save":
            self.metrics.dropped.inc()
        self.warnings.warn(verb, f"the store is not keeping up, so a {verb} was dropped")
