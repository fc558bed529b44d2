"""One process of the campaign: it keeps callers busy on one connector, and forks, clears or reconnects on order."""

import faulthandler
import functools
import gc
import logging
import os
import random
import re
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np

import kvconnector as kvc
from kvconnector.base.threads import ThreadPool
from kvconnector.local import staging
from kvconnector.telemetry import logs
from tests.soak import sizes
from tests.soak.caller import Caller
from tests.soak.ledger import CALLERS, Ledger, private_rows
from tests.soak.retention import Retention
from tests.soak.workload import TIMEOUT
from tests.support import Engine

HUNG = 120  # seconds for what has no deadline of its own


@dataclass(frozen=True)
class Conditions:
    """What all the processes of a stage are told."""

    seed: str
    hurry: float  # seconds; the short timeouts are at most this long
    may_find_damage: bool  # otherwise a block that is called damaged is a finding
    colliding: bool  # all blocks of one size pass each other's checksums
    logs_results: bool
    writes_behind: bool = False  # the stage has a shared tier: some saves are then awaited, and some go in steps
    has_tenants: bool = False  # many requests have a salt, and tests.soak.retention judges every load


@dataclass(frozen=True)
class Worker:
    ledger: Ledger
    number: int
    settings: dict
    conditions: Conditions
    watched: bool  # for growth

    def run(self, orders):
        os.setpgid(0, 0)  # so that the forks of a killed worker can be waited for
        self._watch()
        rows = self.ledger.rows()[self.number]
        callers = [Caller(self, f"worker {self.number} caller {number}", rows, number) for number in range(CALLERS)]
        if self.watched:
            _fill_staging()
        if self.conditions.writes_behind:
            sizes.shorten_slices()
        if self.conditions.writes_behind and self.watched:
            _count_pooled_threads(rows[-1])
        if "s3" in self.settings["backend"]:
            sizes.keep_few_connections()
            self._connect(rows).close()  # obstore's first request starts an event loop, which the process keeps
        before = _held()
        while self._serve(orders, callers, rows) == "reconnect":
            rows[-1]["reconnect"] += 1
        deadline, pause = time.monotonic() + HUNG / 2, 0.02
        while (after := _held()) - before and time.monotonic() < deadline:
            time.sleep(pause := 1.5 * pause)
        if after - before:
            self.complain(f"leak: {(after - before).total()} held after closing, such as {min(after - before)}")
        for caller in callers:
            caller.check_memory()

    def complain(self, text):
        self.ledger.write("findings", f"{text} (worker {self.number})")

    def _serve(self, orders, callers, rows):
        """Work on one connection, and return the order that ended it."""
        ended = threading.Event()

        def keep_busy(caller):
            while not ended.is_set():
                caller.serve(connector) if caller.may_go_on() else ended.wait(0.01)

        with self._connect(rows) as connector:
            threads = [threading.Thread(target=keep_busy, args=(caller,)) for caller in callers]
            for thread in threads:
                thread.start()
            try:
                while (order := orders.recv()) in ("fork", "clear"):
                    self._clear(connector) if order == "clear" else self._fork(int(rows[-1]["fork"]))
                    rows[-1][order] += 1
            finally:
                ended.set()
                for thread in threads:
                    thread.join()
        return order

    @functools.cached_property
    def retention(self):
        return Retention(self.ledger.folder, self.settings["namespace"]) if self.conditions.has_tenants else None

    def _clear(self, connector):
        with suppress(InterruptedError), self.retention.erasing(False) if self.retention else nullcontext():
            if not connector.clear():
                raise InterruptedError

    def _connect(self, rows):
        while True:
            try:
                return Engine(blocks=1).connect(timeout=TIMEOUT, **self.settings)
            except kvc.BackendUnavailable:  # the one way in which `connect` may answer a fault
                rows[-1]["refused"] += 1
                time.sleep(0.1)

    def _fork(self, count):
        """Fork in the middle of calls. The child sits on what it inherited for a while, then connects for itself."""
        if child := os.fork():
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                self.complain(f"crash: a forked child ended with {code}")
            return
        try:
            signal.alarm(HUNG)
            name = f"worker {self.number} child {count}"
            time.sleep(random.Random(f"{self.conditions.seed} {name}").uniform(0, 0.2))
            caller = Caller(self, name, private_rows(), 0)
            with suppress(kvc.BackendUnavailable), Engine(blocks=1).connect(**self.settings) as connector:
                for _ in range(3):
                    caller.serve(connector)
        except Exception:  # noqa: BLE001 - whatever it is, it is a finding
            self.complain(f"exception in a forked child: {traceback.format_exc()}")
        finally:
            os._exit(0)

    def _watch(self):
        def uncaught(event):
            self.complain(f"exception: {event.exc_value!r}\n{''.join(traceback.format_exception(event.exc_value))}")

        threading.excepthook = sys.unraisablehook = uncaught
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        logs._QUIET_SECONDS = 0
        logs.logger.addHandler(_Surprises(self))


class _Surprises(logging.Handler):
    """Notes the errors that only the backend boundary stopped, which point at a bug, and damage that nobody did."""

    def __init__(self, worker):
        super().__init__()
        self._worker, self._ledger = worker, worker.ledger

    def emit(self, record):
        if re.search(r"failed: (?!Timeout)\w+Error: ", text := record.getMessage()):
            self._ledger.write("notes", text)
        elif re.match("(local|files|s3|valkey): .*block.* damaged", text):
            if not (self._worker.conditions.may_find_damage or self._ledger.is_harmed):
                self._worker.complain(f"false alarm: {text}")
        elif "starts again empty" in text:
            self._ledger.write("restarts", re.sub("'/.*?'", "...", text.partition("empty: ")[2]))


def _fill_staging():
    """Left alone, this pool reaches its bound at some random time, which looks like growth."""
    for _ in range(staging._KEPT):
        staging._spare.append(memory := staging.map_private(staging._BUFFER_BYTES))
        np.frombuffer(memory, np.uint8)[:] = 0


def _count_pooled_threads(row):
    """A shared tier's pools fill toward their bounds by dozens of threads in an outage, so each is to count as one."""
    pools, create = [], ThreadPool.__init__

    def create_counted(pool, *arguments):
        create(pool, *arguments)
        pools.append(weakref.ref(pool))

    def count():
        while True:
            counts = [len(pool._idle) + len(pool._running) for each in pools.copy() if (pool := each())]
            row["pooled"] = sum(count - 1 for count in counts if count)
            time.sleep(0.05)

    ThreadPool.__init__ = create_counted
    threading.Thread(target=count, name="counter", daemon=True).start()


def _held():
    gc.collect()
    descriptors = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{name}"))
    with open("/proc/self/maps") as maps:
        mapped = [line.split(None, 5)[-1].strip() for line in maps if re.search("/v1-|kvconnector-staging", line)]
    return Counter([*descriptors, *(thread.name for thread in threading.enumerate()), *mapped])
