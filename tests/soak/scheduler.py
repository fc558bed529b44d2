"""Runs the threads of one process one at a time, on a simulated clock, when the conductor gives the process a turn.

The threads, the product and its files are real. Only the standard library's clocks, locks and random bytes are
replaced, so nothing here depends on how the product is laid out, except for the wrapper around its copy kernel.
"""

import _sqlite3
import _thread
import ctypes
import fcntl
import functools
import gc
import os
import random
import sqlite3
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from multiprocessing.connection import Client

# The kinds of point at which a turn can end, and so at which a fault can land.
BEFORE_COPY = ("before scatter", "before gather")
IN_COPY = (*BEFORE_COPY, "after copy")
POINTS = ("query", "transaction", "commit", "read", "write", "file", *IN_COPY)
_FILE_CALLS = {"read": ["preadv"], "write": ["pwrite"], "file": ["unlink", "rename", "ftruncate", "posix_fallocate"]}
_POINT_SECONDS = 0.0004
_SHORTEST_SLEEP = 0.005  # a sleep may always last longer, and polling for a lock would take most of the real time
_EPOCH = 1_700_000_000

_current = None  # this process's scheduler, once it has one


@dataclass(frozen=True)
class Turn:
    """The conductor's message: go on for `points` points, but no further than one of the kind `stop_at`."""

    now: float
    points: int
    stop_at: str | None
    stall: float  # seconds for which the thread that ended the last turn stays where it is
    orders: list


@dataclass(frozen=True)
class Report:
    """The answer to a turn."""

    now: float
    wakes: float  # when the process next has something to do
    at: str | None  # the kind of point at which it stands, "fork" if it has a new child, or None if all threads wait


@dataclass(eq=False)
class _Thread:
    thread: threading.Thread
    ready: Callable[[], bool] = bool
    wakes: float = 0
    baton: object = field(default_factory=_thread.allocate_lock)  # released to let the thread run

    def __post_init__(self):
        self.baton.acquire()


def divert_clocks():
    """Have the clocks follow the scheduler in a process that gets one. The product binds some as it is imported."""

    def diverted(real, origin, convert):
        return lambda: convert(origin + _current.now) if _current else real()

    for name, origin in (("monotonic", 0), ("perf_counter", 0), ("time", _EPOCH)):
        setattr(time, name, diverted(getattr(time, name), origin, float))
        setattr(time, f"{name}_ns", diverted(getattr(time, f"{name}_ns"), origin, lambda now: int(now * 1e9)))


def run(address, target, takes_orders, *arguments):
    """Be a process of the campaign: call `target` under a scheduler that the conductor at `address` drives."""
    global _current
    _current = scheduler = _Scheduler(address)
    _replace_threads(scheduler)
    _add_points(scheduler)
    _hurry_sqlite()
    # Left alone, the collector would close files at moments that depend on how many objects had been made.
    gc.disable()
    gc.freeze()
    threading.Thread(target=_collect, name="collector").start()
    try:
        target(*([scheduler] if takes_orders else []), *arguments)
    except BaseException:  # noqa: BLE001 - the exit code makes it a finding
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _collect():
    while True:
        time.sleep(0.25)
        gc.collect()


class _Scheduler:
    """Threads take turns in a queue. One gives way when it has to wait, and when the process's turn ends."""

    def __init__(self, address):
        self._address, self._fork, self._waitpid = address, os.fork, os.waitpid
        self._running = _Thread(threading.current_thread())
        self._enrol()

    def recv(self):
        """Wait for the next order."""
        self.wait(lambda: bool(self._orders))
        return self._orders.pop(0)

    def point(self, kind):
        """Pass a place at which another thread or process may get to run."""
        if os.getpid() != self._pid:  # a fork is dropping what the parent's other threads held
            return
        self.now += _POINT_SECONDS
        self._points -= 1
        if self._points <= 0 or kind == self._stop_at:
            self._give_way(bool, self._report(self.now, kind))

    def wait(self, ready, seconds=inf):
        """Return True once `ready()` holds, or False after `seconds`."""
        if not ready():
            self._give_way(ready, seconds)
        return ready()

    def sleep(self, seconds):
        self._give_way(bool, max(seconds, _SHORTEST_SLEEP))

    def threads(self):
        return [each.thread for each in (self._running, *self._queue)]

    def start(self, thread):
        def run():
            new.baton.acquire()
            try:
                thread.run()
            except BaseException:  # noqa: BLE001 - as `threading` does
                threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), thread)))
            self._pass_baton()

        self._queue.append(new := _Thread(thread))
        _thread.start_new_thread(run, ())

    def fork(self):
        if child := self._fork():
            self._report(self.now, "fork")
        else:
            self._conductor.close()
            self._enrol()
        return child

    def waitpid(self, pid, options):
        """The conductor gives nobody a turn while a process is ending, so the answer does not depend on timing."""
        while not (ended := self._waitpid(pid, options | os.WNOHANG))[0] and not options & os.WNOHANG:
            self.sleep(0.05)
        return ended

    def _enrol(self):
        self._pid, self._queue, self._orders = os.getpid(), [], []
        self._conductor = Client(self._address)
        self._conductor.send(self._pid)
        seed = self._conductor.recv()
        random.seed(seed)
        os.urandom = random._urandom = random.Random(f"{seed} bytes").randbytes
        self._take_turn()

    def _give_way(self, ready, seconds):
        me = self._running
        me.ready, me.wakes = ready, self.now + seconds
        self.now += 1e-6  # or a wait too short to change a float would be repeated for ever
        self._queue.append(me)
        self._pass_baton()
        me.baton.acquire()

    def _pass_baton(self):
        while not (first := next((each for each in self._queue if each.wakes <= self.now or each.ready()), None)):
            self._report(min(each.wakes for each in self._queue), None)
        self._queue.remove(first)
        self._running, first.ready = first, bool
        first.baton.release()

    def _report(self, wakes, at):
        """End the turn, wait for the next, and return its stall."""
        self._conductor.send(Report(self.now, wakes, at))
        return self._take_turn()

    def _take_turn(self):
        turn = self._conductor.recv()
        self.now, self._points, self._stop_at = turn.now, turn.points, turn.stop_at
        self._orders += turn.orders
        return turn.stall


class _Lock:
    """`threading` builds its conditions, events and reentrant locks from this."""

    def __init__(self):
        self._held = False

    def acquire(self, blocking=True, timeout=-1):
        if self._held and not (blocking and _current.wait(lambda: not self._held, inf if timeout < 0 else timeout)):
            return False
        self._held = True
        return True

    def release(self):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False

    def locked(self):
        return self._held

    def _at_fork_reinit(self):
        self._held = False

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()


def _replace_threads(scheduler):
    def is_alive(thread):
        return thread in scheduler.threads()

    def join(thread, timeout=None):
        scheduler.wait(lambda: not is_alive(thread), inf if timeout is None else timeout)

    threading.Lock = threading._allocate_lock = _Lock
    threading._CRLock, threading._time, threading.enumerate = None, time.monotonic, scheduler.threads
    threading.Thread.start = lambda thread: scheduler.start(thread)
    threading.Thread.is_alive, threading.Thread.join = is_alive, join
    time.sleep, os.fork, os.waitpid = scheduler.sleep, scheduler.fork, scheduler.waitpid


class _SqliteVfs(ctypes.Structure):
    """The start of `sqlite3_vfs`."""

    _fields_ = (("numbers", ctypes.c_int * 3), ("pointers", ctypes.c_void_p * 12), ("sleep", ctypes.c_void_p))


def _hurry_sqlite():
    """Beside a damaged log, SQLite sleeps for 10 s in the hope that a writer will end, which here gets no turn.

    Without the sleeps it gives the same answer at once. A Python that hides SQLite's symbols just takes longer.
    """
    with suppress(AttributeError):
        find = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_vfs_find
        find.restype = ctypes.POINTER(_SqliteVfs)
        find(None).contents.sleep = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)


def _add_points(scheduler):
    from kvconnector.memory import kernel  # not before `divert_clocks`

    def after_a_point(kind, call):
        def wrapped(*arguments, **options):
            scheduler.point(kind)
            return call(*arguments, **options)

        return wrapped

    class Connection(sqlite3.Connection):
        def execute(self, sql, *parameters):
            scheduler.point("commit" if sql == "COMMIT" else "transaction" if self.in_transaction else "query")
            return super().execute(sql, *parameters)

    def move(scatter, *arguments):
        scheduler.point("before scatter" if scatter else "before gather")
        faults = best.move(scatter, *arguments)
        scheduler.point("after copy")
        return faults

    for kind, names in _FILE_CALLS.items():
        for name in names:
            setattr(os, name, after_a_point(kind, getattr(os, name)))
    fcntl.flock = after_a_point("file", fcntl.flock)
    sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)
    best = kernel.best()
    kernel.best = lambda: replace(best, move=move)
