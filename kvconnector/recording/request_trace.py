"""Records requests in KVC_TRACE_FILE from a thread of its own, so that no caller waits for the file."""

import json
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from kvconnector.base.threads import start_thread
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix
from kvconnector.recording.trace_file import TraceFile
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable

_MOST_TASKS = 4096
_MOST_KEYS = 1 << 19
_TICK_SECONDS = 1.0
_CLOSE_SECONDS = 1.0


def is_on(settings: Settings) -> bool:
    return settings.trace_file is not None and str(settings.trace_file) != os.devnull


def model_digest(settings: Settings, model: ModelIdentity) -> bytes:
    """Return what keeps the requests of one namespace and model apart from those of others."""
    return sha256(
        json.dumps([settings.namespace, model.weights, model.config, settings.weights_version]).encode()
    ).digest()


class Writer:
    """A thread that runs tasks on the trace file from a bounded queue, and `tick` about once a second."""

    def __init__(self, settings: Settings, tick: Callable[[], None] = lambda: None) -> None:
        assert settings.trace_file is not None
        self.file = TraceFile(settings.trace_file)
        self._tick = tick
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._keys = 0
        self._warned: set[str] = set()
        if not start_thread("trace", self._work):
            self._ended.set()

    def submit(self, task: Callable[[], None], keys: int) -> None:
        """Queue `task`, which holds so many `keys`, or drop it if the queue is full."""
        with self._lock:
            if has_room := self._keys < _MOST_KEYS and self._tasks.qsize() < _MOST_TASKS:
                self._keys += keys
                self._tasks.put((task, keys))
        if not has_room:
            self._warn("slow", "they come faster than it can be written: put KVC_TRACE_FILE on a faster disk")

    def attempt(self, task: Callable[[], None]) -> None:
        """Run `task` here, and turn a fault of the file into a warning."""
        try:
            task()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            self._warn("fault", f"it cannot be written ({cause}): make room for it, or change KVC_TRACE_FILE")

    def close(self, last: Callable[[], None] = lambda: None, seconds: float = _CLOSE_SECONDS) -> None:
        """End the thread after the queued tasks and `last`, and wait at most `seconds` for that."""
        self._tasks.put((last, 0))
        self._tasks.put(None)
        self._ended.wait(seconds)

    def _work(self) -> None:
        ticked = time.monotonic()
        while True:
            try:
                if (item := self._tasks.get(timeout=_TICK_SECONDS)) is None:
                    break
                self.attempt(item[0])
                with self._lock:
                    self._keys -= item[1]
            except queue.Empty:
                pass
            if time.monotonic() - ticked >= _TICK_SECONDS:
                ticked = time.monotonic()
                self._tick()
        self._ended.set()

    def _warn(self, topic: str, cause: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", printable(f"requests are missing from the trace {str(self.file.path)!r}, as {cause}"))


class RequestTrace:
    """Records requests in KVC_TRACE_FILE, for a plugin that sees each request of its engine end.

    Without this, each connector infers requests from its calls. So a plugin that uses it passes `trace_file=os.devnull`
    to every `connect`. It does nothing if `settings` name no trace file.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer = Writer(settings) if is_on(settings) else None

    def __bool__(self) -> bool:
        """Whether requests are recorded."""
        return self._writer is not None

    def add(self, model: ModelIdentity, prefix: Prefix, seconds_ago: float) -> None:
        """Record a request to `model` that arrived `seconds_ago`. `prefix` has all its blocks, and its `prompt_length`.

        Returns at once. If the file cannot be written, the request is left out, with one warning.
        """
        if self._writer and prefix._prompt_key:
            self._writer.submit(partial(self._write, model, prefix, time.time() - seconds_ago), len(prefix.keys))

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Write the queued requests, waiting at most `timeout` seconds."""
        if self._writer:
            self._writer.close(seconds=timeout)

    def _write(self, model: ModelIdentity, prefix: Prefix, arrived: float) -> None:
        assert self._writer is not None
        keys, size = (
            (prefix if self._settings.cache_output else prefix._within(prefix._prompt_length)).keys,
            prefix.block_size,
        )
        self._writer.file.append(
            model_digest(self._settings, model), keys, prefix._prompt_tokens // size, size, arrived
        )
