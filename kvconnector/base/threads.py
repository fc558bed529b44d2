"""Background threads: a thread pool with a bounded queue, and a timer that enforces deadlines."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Task = Callable[[], None]
_T = TypeVar("_T")
_MAX_STAND_INS = 12

# All threads are daemons, unlike those of concurrent.futures: a backend that hangs must not keep a process alive.


class ThreadPool:
    """Runs tasks in order of arrival on `threads` threads, with at most `capacity` waiting."""

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self._name, self._threads, self._capacity = name, threads, capacity
        self._changed = threading.Condition()
        self._waiting: deque[Task] = deque()
        self._running: set[Task] = set()
        self._stuck: set[Task] = set()
        self._started = 0
        self._closed = False

    def submit(self, task: Task) -> bool:
        """Queue `task`, or return False when there is no room."""
        with self._changed:
            if len(self._waiting) >= self._capacity or self._closed:
                return False
            self._grow(len(self._waiting) + 1)
            if not self._started:
                return False
            self._waiting.append(task)
            self._changed.notify()
            return True

    def call(self, function: Callable[[], _T]) -> Future[_T]:
        """Queue `function` and return its future. If it cannot be queued, run it on this thread."""
        return _hand_over(function, self.submit)

    def abandon(self, task: Task) -> None:
        """Give up on `task`: remove it from the queue or, if it is running, let a new thread replace its own."""
        with self._changed:
            if task in self._running:
                self._stuck.add(task)
                self._grow(len(self._waiting))
            elif task in self._waiting:
                self._waiting.remove(task)

    def close(self) -> None:
        """Let the threads end once the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _limit(self) -> int:
        return self._threads + min(len(self._stuck), _MAX_STAND_INS)

    def _grow(self, waiting: int) -> None:
        if self._started < min(self._limit(), waiting + len(self._running)):
            self._started += start_thread(self._name, self._work)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            if not (surplus := self._started > self._limit()):
                self._changed.wait_for(lambda: self._waiting or self._closed)
            if surplus or not self._waiting:
                self._started -= 1
                return False
            task = self._waiting.popleft()
            self._running.add(task)
        try:
            task()
        finally:
            with self._changed:
                self._running.discard(task)
                self._stuck.discard(task)
        return True


class Alarm:
    """A timer thread that calls each task at its time, unless the task is cancelled first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._times: list[tuple[float, int]] = []
        self._tasks: dict[int, Task] = {}
        self._tickets = itertools.count()
        self._wakes_at = 0.0
        self._closed = False
        threading.Thread(target=self._work, name="kvconnector-alarm", daemon=True).start()

    def set(self, when: float, task: Task) -> int:
        """Schedule `task` for a `time.monotonic` value, and return a ticket for `cancel`."""
        with self._changed:
            ticket = next(self._tickets)
            self._tasks[ticket] = task
            heapq.heappush(self._times, (when, ticket))
            if when < self._wakes_at:
                self._changed.notify()
            return ticket

    def cancel(self, ticket: int) -> None:
        with self._changed:
            self._tasks.pop(ticket, None)
            if len(self._times) > 2 * len(self._tasks) + 64:
                self._times = sorted(entry for entry in self._times if entry[1] in self._tasks)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while task := self._next_due():
            task()
            del task  # it may hold an engine's tensors

    def _next_due(self) -> Task | None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                self._wakes_at = self._times[0][0] if self._times else now + 60
                if self._wakes_at > now:
                    self._changed.wait(self._wakes_at - now)
                elif task := self._tasks.pop(heapq.heappop(self._times)[1], None):
                    return task
            return None


def start_thread(name: str, task: Task) -> bool:
    """Start a daemon thread, or return False where none can start, as while the interpreter exits."""
    try:
        threading.Thread(target=task, name=f"kvconnector-{name}", daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_background(name: str, function: Callable[[], _T]) -> Future[_T]:
    """Run `function` on a thread of its own, or on this one where none can start."""
    return _hand_over(function, lambda task: start_thread(name, task))


def _hand_over(function: Callable[[], _T], start: Callable[[Task], bool]) -> Future[_T]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001 - handed to whoever waits
            future.set_exception(error)

    if not start(run):
        run()
    return future
