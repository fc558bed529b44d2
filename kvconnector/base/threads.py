"""Background threads: a thread pool with a bounded queue, and a timer that enforces deadlines."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Task = Callable[[], None]
_T = TypeVar("_T")
_MAX_STAND_INS = 12

# All threads are daemons, unlike those of concurrent.futures: a backend that hangs must not keep a process alive.


class _Thread:
    """What a pool knows of one of its threads, which sleeps on `wake` until it is given a task or must end."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self.wake = threading.Lock()


class ThreadPool:
    """Runs tasks in order of arrival, `threads` at a time, with at most `capacity` waiting.

    Threads start when they are needed. If a task raises, `threading.excepthook` is told, and its thread goes on.
    """

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self._name, self._threads, self._capacity = name, threads, capacity
        self._lock = threading.Lock()
        self._waiting: deque[Task] = deque()
        self._running: set[Task] = set()
        self._stuck: set[Task] = set()
        self._idle: list[_Thread] = []
        self._has_threads = self._closed = False

    def submit(self, task: Task) -> bool:
        """Queue `task`, or return False when there is no room."""
        with self._lock:
            if len(self._waiting) >= self._capacity or self._closed:
                return False
            self._waiting.append(task)
            self._hand_out()
            if not (can_run := self._has_threads or bool(self._running)):  # no thread could start
                self._waiting.pop()
            return can_run

    def call(self, function: Callable[[], _T]) -> Future[_T]:
        """Queue `function` and return its future. If it cannot be queued, run it on this thread."""
        return _hand_over(function, self.submit)[0]

    def call_within(self, seconds: float, function: Callable[[], _T]) -> _T:
        """Return or raise what `function` does, or abandon it after `seconds` and raise `TimeoutError`."""
        future, task = _hand_over(function, self.submit)
        if not wait([future], max(0.0, seconds)).done:
            self.abandon(task)
            raise TimeoutError(f"no answer in {seconds:.3g} s")
        return future.result()

    def enter(self, task: Task) -> bool:
        """If `task` could start at once, count it as running until `leave`, so that the caller may run it itself."""
        with self._lock:
            if has_room := not self._waiting and self._has_room():
                self._running.add(task)
            return has_room

    def leave(self, task: Task) -> None:
        """Stop counting `task` as running, because it has ended or its thread goes on with another pool's work."""
        with self._lock:
            self._running.discard(task)
            self._stuck.discard(task)
            self._hand_out()

    def abandon(self, task: Task) -> None:
        """Give up on `task`: remove it from the queue or, if it is running, let a new thread replace its own."""
        with self._lock:
            if task in self._running:
                self._stuck.add(task)
                self._hand_out()
            elif task in self._waiting:
                self._waiting.remove(task)

    def close(self) -> None:
        """Let the threads end once the queue is empty."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().wake.release()

    def _has_room(self) -> bool:
        return len(self._running) < self._threads + min(len(self._stuck), _MAX_STAND_INS)

    def _hand_out(self) -> None:
        """Give the waiting tasks that have room to the threads that ran last, whose caches are warmest."""
        while self._waiting and self._has_room() and (thread := self._idle.pop() if self._idle else self._start()):
            thread.task = self._waiting.popleft()
            self._running.add(thread.task)
            thread.wake.release()

    def _start(self) -> _Thread | None:
        thread = _Thread()
        thread.wake.acquire()
        if not start_thread(self._name, lambda: self._work(thread)):
            return None
        self._has_threads = True
        return thread

    def _work(self, thread: _Thread) -> None:
        while thread.wake.acquire() and thread.task:
            _run_reporting(thread.task)
            with self._lock:
                self._running.discard(thread.task)
                self._stuck.discard(thread.task)
                thread.task = None  # it may hold an engine's tensors
                if self._closed and not (self._waiting and self._has_room()):
                    return
                self._idle.append(thread)
                self._hand_out()


class Alarm:
    """A timer thread that calls each task at its time, unless the task is cancelled first.

    It looks at its tasks at least every `tick` seconds, so one that is due later than that is set without waking it.
    """

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._times: list[tuple[float, int]] = []
        self._tasks: dict[int, Task] = {}
        self._tickets = itertools.count()
        self._wakes_at = 0.0
        self._closed = False
        threading.Thread(target=self._work, name="kvconnector-alarm", daemon=True).start()

    def set(self, when: float, task: Task) -> int:
        """Schedule `task` for a `time.monotonic` value, and return a ticket for `cancel`."""
        with self._lock:
            if len(self._times) > 2 * len(self._tasks) + 256:
                self._times = sorted(entry for entry in self._times if entry[1] in self._tasks)
            ticket = next(self._tickets)
            self._tasks[ticket] = task
            heapq.heappush(self._times, (when, ticket))
            if when < self._wakes_at:
                self._changed.notify()
            return ticket

    def cancel(self, ticket: int) -> None:
        self._tasks.pop(ticket, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while task := self._next_due():
            _run_reporting(task)
            del task  # it may hold an engine's tensors

    def _next_due(self) -> Task | None:
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                while self._times and (self._times[0][0] <= now or self._times[0][1] not in self._tasks):
                    if task := self._tasks.pop(heapq.heappop(self._times)[1], None):
                        return task
                self._wakes_at = min(self._times[0][0], now + self._tick) if self._times else now + self._tick
                self._changed.wait(self._wakes_at - now)
            return None


def _run_reporting(task: Task) -> None:
    try:
        task()
    except BaseException as error:  # noqa: BLE001 - reported as if it had ended the thread
        thread = threading.current_thread()
        threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, thread)))


def start_thread(name: str, task: Task) -> bool:
    """Start a daemon thread, or return False where none can start, as while the interpreter exits."""
    try:
        threading.Thread(target=task, name=f"kvconnector-{name}", daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_background(name: str, function: Callable[[], _T]) -> Future[_T]:
    """Run `function` on a thread of its own, or on this one where none can start."""
    return _hand_over(function, lambda task: start_thread(name, task))[0]


def _hand_over(function: Callable[[], _T], start: Callable[[Task], bool]) -> tuple[Future[_T], Task]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - handed to whoever waits, whom a `SystemExit` must not end
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    if not start(run):
        run()
    return future, run
