"""Wraps SQLite in WAL mode. Every wait has a deadline, and writers take their turns in order."""

import json
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from kvconnector.base.private_folder import open_private
from kvconnector.local.blocks import Clock, within
from kvconnector.local.index import errors, forks, lock_holder
from kvconnector.local.index.errors import Damaged
from kvconnector.local.index.sigbus import lower_shield, raise_shield
from kvconnector.local.index.write_queue import WriteQueue

_WAL_BYTES = 1 << 20
_LONGEST_WAL = (4 << 20, 32 << 20)  # for the smallest stores and for the largest
_STALL_SECONDS = 2.0  # if no process commits for this long, the one with the write lock is probably stopped
_LEAST_LOCK_WAIT_SECONDS = 0.05  # for each later attempt, until the lock has been acquired again
_TURN_SECONDS = 0.1  # a waiter that leaves the lock free for this long loses its turn
_as_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()

__all__ = ["Damaged", "Database", "Transaction"]


class Transaction:
    """Runs SQL on one pooled connection for the length of one call.

    Python's sqlite3 releases the GIL for every row, and next to a busy engine thread it takes milliseconds to get it
    back. So a batch is passed in as one JSON list and returned as one, and each statement runs in a single step.
    """

    def __init__(self, connection: sqlite3.Connection, remaining: Clock) -> None:
        self.connection, self._remaining = connection, remaining
        self.counters: dict[str, Any] = {}  # cached at the first read; reliable only in a write transaction

    def try_to_lock(self) -> bool:
        """Take the write lock if it is free."""
        try:
            self.connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if not any(word in str(error) for word in errors.BUSY):
                raise
        return self.connection.in_transaction

    def changes(self, sql: str, **parameters: Any) -> int:
        """Execute `sql`, and return how many rows it changed."""
        before = self.connection.total_changes
        self.run(sql, **parameters)
        return self.connection.total_changes - before

    def run(self, sql: str, **parameters: Any) -> Any:
        """Execute `sql`, and return the first value of its first row, or None. List parameters are sent as JSON.

        Raises `TimeoutError` if the index is still locked at the deadline.
        """
        for name, value in parameters.items():
            if type(value) is list:
                parameters[name] = _as_json(value)
        while True:
            try:
                rows = self.connection.execute(sql, parameters).fetchall()
                return rows[0][0] if rows else None
            except sqlite3.OperationalError as error:
                # SQLite's own busy timeout is not used. It backs off to 100 ms, which starves a writer that competes
                # with others, and it does not know the call's deadline.
                if not any(word in str(error) for word in errors.BUSY):
                    raise
                if not self._remaining():
                    raise TimeoutError("another process holds the index's lock") from None
                time.sleep(random.uniform(0.0002, 0.002))

    def rows(self, columns: str, source: str, **parameters: Any) -> list[list[Any]]:
        """Return `columns` of each row of the query `source`, in no particular order."""
        text = self.run(f"SELECT json_group_array(json_array({columns})) FROM ({source})", **parameters)
        return [] if text == "[]" else list(json.loads(text))

    def mapping(self, columns: str, source: str, **parameters: Any) -> dict[int, int]:
        """Return a dict from the first of two integer `columns` to the second."""
        return {row[0]: row[1] for row in self.numbers(columns, source, **parameters)}

    def numbers(self, columns: str, source: str, **parameters: Any) -> list[list[int]]:
        """Return the result of `rows`, sorted. Raises `Damaged` if any value is not an integer."""
        rows = self.rows(columns, source, **parameters)
        if not set(map(type, chain.from_iterable(rows))) <= {int}:
            raise Damaged("the index holds something else where a number belongs")
        return sorted(rows)


class Database:
    """A pool of connections to the index at `path`. Raises `Damaged` if that is missing or corrupt.

    `prepare` is called with each new connection.
    """

    @staticmethod
    def create(path: Path, schema: str) -> None:
        os.close(open_private(path, os.O_CREAT | os.O_WRONLY))
        try:
            with forks.postponed, closing(sqlite3.connect(path, isolation_level=None)) as new:
                new.executescript(f"PRAGMA synchronous = NORMAL; BEGIN; {schema} COMMIT; PRAGMA journal_mode = WAL;")
        except errors.FROM_SQLITE as error:
            raise errors.translated(error, path) from None

    def __init__(self, path: Path, remaining: Clock, prepare: Callable[[sqlite3.Connection], object] = id) -> None:
        # While a connection inherited from a parent process is open, SQLite mistakes the parent's locks for its own.
        for other in list(_databases):
            other.close_if_inherited()
        self._path, self._prepare = path, prepare
        self._pid: int = os.getpid()
        self._files = [f"{path}{ending}" for ending in ("", "-wal", "-shm")]
        self._idle: list[sqlite3.Connection] = []
        self._shared = _SharedMemoryFile()
        self._stalled = 0.0  # seconds of waiting for the write lock since it was last seen to change hands
        self._turns = 0  # how often it has been seen to do so
        self._holder_name, self._holder_until = "", 0.0
        self._write_lock = threading.Lock()  # this process's writers queue here, which is cheaper than polling
        self._most_wal_bytes = _LONGEST_WAL[1]
        weakref.finalize(self, _release, self._pid, self._idle, self._shared).atexit = False
        _databases.add(self)
        if not path.exists():
            raise Damaged("the index is gone")
        with self.reading(remaining) as txn:
            txn.run("SELECT count(*) FROM sqlite_master")
        try:
            self._queue = WriteQueue(path.parent)
            self._shared.watch(self._files[2])
            self._inodes = [os.stat(file).st_ino for file in self._files]
        except FileNotFoundError:
            raise Damaged("the index is gone") from None

    def close_if_inherited(self) -> None:
        """Close the idle connections if a parent process opened them before it forked."""
        if self._pid != os.getpid():
            _close_all(self._idle)

    def intact(self) -> bool:
        """Say whether the index's files are still the ones that were opened.

        SQLite deletes none of them while a connection is open, so any change came from outside.
        """
        try:
            return self._shared.intact() and [os.stat(file).st_ino for file in self._files] == self._inodes
        except (FileNotFoundError, NotADirectoryError):
            return False

    def disk_bytes(self) -> int:
        """Return the bytes that the index's files take. The write-ahead log counts as at least its usual peak."""
        index, log, shared = map(os.path.getsize, self._files)
        return index + max(log, _WAL_BYTES) + shared

    def keep_log_under(self, size: int) -> None:
        """Limit the write-ahead log to about `size`. Writes fail while a stopped reader keeps it longer than that."""
        self._most_wal_bytes = min(max(size, _LONGEST_WAL[0]), _LONGEST_WAL[1])

    @contextmanager
    def reading(self, remaining: Clock) -> Iterator[Transaction]:
        """Lend a connection for reading. Each statement sees one consistent state of the index."""
        with forks.postponed:
            lost_pages, connection = raise_shield(), None
            try:
                try:
                    connection = self._idle.pop()
                except IndexError:
                    connection = self._connect(remaining)
                try:
                    yield Transaction(connection, remaining)
                finally:
                    if connection.in_transaction:
                        connection.rollback()
            except errors.FROM_SQLITE as error:
                raise errors.translated(error, self._path) from None
            finally:
                if connection:
                    self._idle.append(connection)
                if lower_shield() != lost_pages:
                    self._shared.report_truncation()

    @contextmanager
    def writing(self, remaining: Clock) -> Iterator[Transaction]:
        """Lend a connection that holds the write lock, and commit if no error is raised.

        Raises `TimeoutError` if the lock is not acquired within `remaining`, or once it has stayed in one holder's
        hands for `_STALL_SECONDS`. A long queue that moves is waited out.
        """
        least = within(_LEAST_LOCK_WAIT_SECONDS)

        def waiting() -> float:
            return remaining() if self._stalled < _STALL_SECONDS else min(least(), remaining())

        self._lock_out_threads(waiting)
        try:
            with self.reading(remaining) as txn:
                self._shorten_log(txn, remaining)
                if self._queue.ahead() is not None or not txn.try_to_lock():
                    self._wait_in_line(txn, waiting)
                self._stalled = 0.0
                yield txn
                txn.run("COMMIT")
                self._stalled = 0.0
        finally:
            self._turns += 1
            self._write_lock.release()

    def _lock_out_threads(self, waiting: Clock) -> None:
        began, turns = time.monotonic(), self._turns
        while not self._write_lock.acquire(timeout=min(waiting(), _LEAST_LOCK_WAIT_SECONDS)):
            if turns != self._turns:
                began, turns = time.monotonic(), self._turns
            self._stalled = max(self._stalled, time.monotonic() - began)
            if not waiting():
                raise TimeoutError("another call holds the index's lock")

    def _wait_in_line(self, txn: Transaction, waiting: Clock) -> None:
        self._queue.join()
        try:
            version, looked = txn.run("PRAGMA data_version"), time.monotonic()
            moved, before = looked, None
            while True:
                if (ahead := self._queue.ahead()) != before:
                    moved, before = looked, ahead
                is_overdue = ahead is not None and looked - moved > _TURN_SECONDS
                if (ahead is None or is_overdue) and txn.try_to_lock():
                    if ahead is not None:
                        self._queue.pass_over(ahead)
                    return
                if not waiting():
                    raise TimeoutError(f"{self._holder()} holds the index's lock")
                time.sleep(0.0002 if ahead is None and looked - moved < _TURN_SECONDS else 0.001)
                self._stalled, looked = self._stalled + time.monotonic() - looked, time.monotonic()
                if (latest := txn.run("PRAGMA data_version")) != version:
                    version, moved, self._stalled, self._turns = latest, looked, 0.0, self._turns + 1
        finally:
            self._queue.leave()

    def _holder(self) -> str:
        """Name the process that has stalled the lock. Finding it is slow, so the answer is kept for a while."""
        if self._stalled < _STALL_SECONDS:
            return "another process"
        if time.monotonic() >= self._holder_until:
            self._holder_name, self._holder_until = lock_holder.name(self._files[2]), time.monotonic() + _STALL_SECONDS
        return self._holder_name

    def _shorten_log(self, txn: Transaction, remaining: Clock) -> None:
        """Empty the write-ahead log if it is over its limit. A reader paused in a query would let it grow for ever."""
        began = time.monotonic()
        while os.path.getsize(self._files[1]) > self._most_wal_bytes and txn.run("PRAGMA wal_checkpoint(TRUNCATE)"):
            waited = time.monotonic() - began
            if not remaining() or waited > max(_LEAST_LOCK_WAIT_SECONDS, _STALL_SECONDS - self._stalled):
                self._stalled += waited
                raise TimeoutError("a stopped process keeps the index's log from being emptied")
            time.sleep(0.002)

    def _connect(self, remaining: Clock) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        txn = Transaction(connection, remaining)
        pragmas = ["synchronous = NORMAL", "temp_store = MEMORY", "cell_size_check = ON", "wal_autocheckpoint = 200"]
        pragmas += ["recursive_triggers = ON"]  # or a row that is replaced would not count as deleted
        with ExitStack() as on_failure:  # these are the first statements to meet a damaged index
            on_failure.callback(connection.close)
            for pragma in (*pragmas, f"journal_size_limit = {_WAL_BYTES}"):
                txn.run(f"PRAGMA {pragma}")
            self._prepare(connection)
            on_failure.pop_all()
        return connection


class _SharedMemoryFile:
    """Watches SQLite's `-shm` file. SQLite maps it, so a truncated one would cause a SIGBUS, even on close."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._size, self._cut = 0, False

    def watch(self, path: str) -> None:
        # Closing a descriptor that was not opened with O_PATH would drop SQLite's POSIX locks on the file.
        self.descriptor = os.open(path, os.O_PATH)
        self.intact()

    def report_truncation(self) -> None:
        self._cut = True
        raise Damaged("the index's shared memory was cut in the middle of a query")

    def intact(self) -> bool:
        """Say whether the file has never been truncated. If it has, restore its size."""
        if self.descriptor is not None:
            known = self._size
            size = os.fstat(self.descriptor).st_size
            if size < known:
                self._cut = True
                os.truncate(f"/proc/self/fd/{self.descriptor}", known)
            self._size = max(self._size, size)
        return not self._cut


def _close_all(connections: list[sqlite3.Connection]) -> None:
    while connections:
        raise_shield()
        try:
            with forks.postponed, suppress(sqlite3.Error):
                connections.pop().close()
        finally:
            lower_shield()


def _release(pid: int, connections: list[sqlite3.Connection], shared: _SharedMemoryFile) -> None:
    if pid == os.getpid():
        with suppress(OSError):
            shared.intact()
        _close_all(connections)
    if shared.descriptor is not None:
        os.close(shared.descriptor)
