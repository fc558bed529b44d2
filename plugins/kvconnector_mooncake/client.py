"""Calls Mooncake's client in a child process, with deadlines, and replaces that process when it dies or hangs."""

import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvconnector import ConfigError
from kvconnector_mooncake import addresses, child
from kvconnector_mooncake.process import Process, logger
from kvconnector_mooncake.settings import MooncakeSettings
from kvconnector_mooncake.staging import SharedStaging

_OVERDUE = 2.0  # a call still running this long after its deadline is hung, and spins a core until it is killed
_LAST_CHANCE = 0.05
_TO_LEAVE = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_MAX_QUARANTINED = 3
# Mooncake otherwise keeps a holder's port and memory for good, and never reaches one that restarts under its old name.
_REFRESH = {"MC_TE_METADATA_REFRESH_INTERVAL_SECONDS": "10"}


class Watch(NamedTuple):
    """If a call has no answer after `seconds`, `is_hopeless` is asked whether to give it up."""

    seconds: float
    is_hopeless: Callable[[], bool]


class GivenUp(TimeoutError):
    """A call was left running before its deadline, because its `Watch` found it hopeless."""


@dataclass(eq=False)
class _Run:
    """One child process, with the links and the staging memory that are released when it ends."""

    process: Process
    # By whether they serve transfers, whose threads in the child have a lower priority.
    idle_links: dict[bool, list[socket.socket]] = field(default_factory=lambda: {False: [], True: []})
    staging: set[int] = field(default_factory=set)
    quarantined: list[SharedStaging] = field(default_factory=list)


class Client:
    """Gives `segment_bytes` to the pool for as long as its process lives. Safe to share between threads."""

    def __init__(
        self, settings: MooncakeSettings, segment_bytes: int, to_join: float, on_fault: Callable[[str, str], None]
    ) -> None:
        self._settings, self._segment_bytes, self._to_join, self._on_fault = settings, segment_bytes, to_join, on_fault
        self._has_metadata_server = settings.metadata_server not in (None, addresses.PEER_TO_PEER)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._run: _Run | None = None
        self._joining: Process | None = None
        self._outage: str | None = None  # why the last start failed
        first = self._start()
        threading.Thread(target=self._keep_alive, args=(first,), name="kvconnector-mooncake", daemon=True).start()

    def call(
        self,
        verb: str,
        seconds: float,
        staging: SharedStaging | None = None,
        watch: Watch | None = None,
        /,
        **arguments: Any,
    ) -> Any:
        """Return the result of a method of `child.Calls`, or raise by the time `seconds` have passed."""
        deadline = time.monotonic() + seconds
        run, link = self._take_link(deadline, staging is not None)
        try:
            if staging is not None:
                run.staging.add(staging.serial)
                arguments["serial"] = staging.serial
            link.settimeout(max(0.001, deadline - time.monotonic()))
            child.send(link, [verb, arguments], [] if staging is None else [staging.descriptor])
            if watch and not _has_answer(link, watch.seconds):
                if watch.is_hopeless() and not _has_answer(link, _LAST_CHANCE):
                    raise GivenUp
                link.settimeout(max(0.001, deadline - time.monotonic()))
            answer, _ = child.receive(link)
        except TimeoutError as error:
            threading.Thread(target=self._await_late_answer, args=(run, link), daemon=True).start()
            if isinstance(error, GivenUp):
                raise
            raise TimeoutError(f"Mooncake did not answer within {seconds:.2g} s") from None
        except OSError:
            link.close()
            run.process.stop()
            raise ConnectionResetError("Mooncake's client ended in the middle of a call") from None
        with self._changed:
            if self._run is run:
                run.idle_links[staging is not None].append(link)
            else:
                link.close()
        if "error" in answer:
            raise OSError(answer["error"])
        return answer["result"]

    def quarantine(self, staging: SharedStaging) -> None:
        """Keep staging that the client may still use until its process ends, which several such failures bring about.

        That also recovers a client that is stuck. If the pages were released sooner, a late put would store zeros.
        """
        with self._changed:
            if (run := self._run) is None or staging.serial not in run.staging:
                staging.discard()
                return
            run.quarantined.append(staging)
        if len(run.quarantined) >= _MAX_QUARANTINED:
            run.process.stop()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            run, joining = self._run, self._joining
            self._changed.notify_all()
        # A segment that just vanishes stays listed for 10 s, and a metadata server keeps a killed client's entry.
        is_known = self._segment_bytes or self._has_metadata_server
        if run:
            run.process.stop(_TO_LEAVE if is_known else 0.0)
        if joining:
            joining.stop()

    def _take_link(self, deadline: float, transfers: bool) -> tuple[_Run, socket.socket]:
        def alive() -> _Run | None:
            return self._run if self._run and not self._run.process.ended.is_set() else None

        with self._changed:
            self._changed.wait_for(
                lambda: alive() or self._outage or self._closed.is_set(), deadline - time.monotonic()
            )
            if self._closed.is_set():
                raise OSError("the backend is closed")
            if not (run := alive()):
                raise OSError(self._outage) if self._outage else TimeoutError("Mooncake's client is being replaced")
            return run, idle.pop() if (idle := run.idle_links[transfers]) else run.process.new_link()

    @staticmethod
    def _await_late_answer(run: _Run, link: socket.socket) -> None:
        with link:
            try:
                link.settimeout(_OVERDUE)
                child.receive(link)
            except (OSError, ValueError):
                run.process.stop()

    def _start(self) -> _Run:
        setup = self._settings.setup(self._segment_bytes)
        with self._changed:
            if self._closed.is_set():
                raise OSError("the backend is closed")
            process = self._joining = Process(setup.variables, _REFRESH if self._has_metadata_server else {})
        try:
            process.set_up(setup, self._to_join, self._settings.replicate_config())
        except BaseException:
            process.stop()
            raise
        logger.debug("process %d joined Mooncake with %r", process.popen.pid, setup)
        with self._changed:
            self._run, self._joining, self._outage = _Run(process), None, None
            self._changed.notify_all()
            return self._run

    def _keep_alive(self, run: _Run | None) -> None:
        while run:
            run.process.ended.wait()
            with self._changed:
                self._run = None
                for link in run.idle_links[False] + run.idle_links[True]:
                    link.close()
            for staging in run.quarantined:
                staging.discard()
            if not self._closed.is_set():
                what = "holder of this worker's segment" if self._segment_bytes else "client"
                words = run.process.causes.last_words
                fate = f"aborted ({words})" if words else "hung, failed or was killed"
                self._on_fault(
                    "restart", f"the {what} {fate}, and is being replaced: if this goes on, run `kvconnector doctor`"
                )
            run = self._restart()

    def _restart(self) -> _Run | None:
        pause = _FIRST_PAUSE
        while not self._closed.wait(pause):
            try:
                return self._start()
            except (ConfigError, OSError, RuntimeError) as error:  # the last: no thread could start
                with self._changed:
                    self._outage = str(error)
                    self._changed.notify_all()
            pause = min(2 * pause, _LONGEST_PAUSE)
        return None


def _has_answer(link: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(link, select.POLLIN)
    return bool(poll.poll(1000 * seconds))
