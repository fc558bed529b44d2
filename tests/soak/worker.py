"""One process of the campaign: it keeps callers busy on one connector, and forks, clears or reconnects on order."""

import faulthandler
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
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

import kvconnector as kvc
from kvconnector import logs
from kvconnector.local import staging
from kvconnector.transfer.host import HostCopy
from tests.soak.caller import TIMEOUT, Caller
from tests.soak.ledger import CALLERS, Ledger, private_rows
from tests.support import Engine

HUNG = 120  # seconds for what has no deadline of its own


@dataclass(frozen=True)
class Worker:
    ledger: Ledger
    number: int
    seed: str
    settings: dict
    verified: bool
    watched: bool  # for growth

    def run(self, orders):
        os.setpgid(0, 0)  # so that the forks of a killed worker can be waited for
        self._watch()
        rows = self.ledger.rows()[self.number]
        callers = [self._caller(rows, number) for number in range(CALLERS)]
        if self.watched:
            _fill_staging()
        before = _held()
        while self._serve(orders, callers, rows) == "reconnect":
            rows[-1]["reconnect"] += 1
        deadline = time.monotonic() + HUNG / 2
        while (after := _held()) != before and time.monotonic() < deadline:
            time.sleep(0.05)
        if after != before:
            self._complain(f"leak: held {before} before connecting, and {after} after closing")

    def _serve(self, orders, callers, rows):
        """Work on one connection, and return the order that ended it."""
        ended = threading.Event()

        def keep_busy(caller):
            while not ended.is_set():
                caller.request(connector)

        with self._connect(rows) as connector:
            threads = [threading.Thread(target=keep_busy, args=(caller,)) for caller in callers]
            for thread in threads:
                thread.start()
            try:
                while (order := orders.recv()) in ("fork", "clear"):
                    connector.clear() if order == "clear" else self._fork(f"{self.seed} {rows[-1]['fork']}")
                    rows[-1][order] += 1
            finally:
                ended.set()
                for thread in threads:
                    thread.join()
        return order

    def _connect(self, rows):
        while True:
            try:
                return Engine(blocks=1).connect(timeout=TIMEOUT, **self.settings)
            except kvc.BackendUnavailable:  # the one way in which `connect` may answer a fault
                rows[-1]["refused"] += 1
                time.sleep(0.1)

    def _fork(self, seed):
        """Fork in the middle of calls. The child sits on what it inherited for a while, then connects for itself."""
        if child := os.fork():
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                self._complain(f"crash: a forked child ended with {code}")
            return
        try:
            signal.alarm(HUNG)
            time.sleep(random.Random(seed).uniform(0, 0.2))
            caller = self._caller(private_rows(), 0)
            with suppress(kvc.BackendUnavailable), Engine(blocks=1).connect(**self.settings) as connector:
                for _ in range(3):
                    caller.request(connector)
        except Exception:  # noqa: BLE001 - whatever it is, it is a finding
            self._complain(f"exception in a forked child: {traceback.format_exc()}")
        finally:
            os._exit(0)

    def _caller(self, rows, number):
        return Caller(f"{self.seed} {number}", self.settings["namespace"], rows, number, self._complain)

    def _complain(self, text):
        self.ledger.write("findings", f"{text} (worker {self.number})")

    def _watch(self):
        def uncaught(event):
            self._complain(f"exception: {''.join(traceback.format_exception(event.exc_value))}")

        threading.excepthook = sys.unraisablehook = uncaught
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        logs._QUIET_SECONDS = 0
        logs.logger.addHandler(_Surprises(self.ledger))
        if not self.verified:
            HostCopy._step = _trusting(HostCopy._step)


def _trusting(step):
    def trusting(self, regions, blocks, batch):
        if batch.expected is None:
            return step(self, regions, blocks, batch)
        self._kernel.move(True, regions, blocks, batch.objects, batch.crcs)
        return np.ones(len(blocks), dtype=np.bool_)

    return trusting


class _Surprises(logging.Handler):
    """Notes the errors that only the backend boundary stopped. They break no promise, but point at a bug."""

    def __init__(self, ledger):
        super().__init__()
        self._ledger = ledger

    def emit(self, record):
        if re.search(r"failed: (?!Timeout)\w+Error: ", text := record.getMessage()):
            self._ledger.write("notes", text)
        elif "starts again empty" in text:
            self._ledger.write("restarts", re.sub("'/.*?'", "...", text.partition("empty: ")[2]))


def _fill_staging():
    """Left alone, this pool reaches its bound at some random time, which looks like growth."""
    for _ in range(staging._KEPT):
        staging._spare.append(memory := staging.fresh(staging.BATCH_BYTES))
        np.frombuffer(memory, np.uint8)[:] = 0


def _held():
    gc.collect()
    descriptors = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{name}"))
    with open("/proc/self/maps") as maps:
        mapped = [line.split(None, 5)[-1].strip() for line in maps if re.search("/v1-|kvconnector-staging", line)]
    return sorted(descriptors), sorted(thread.name for thread in threading.enumerate()), mapped
