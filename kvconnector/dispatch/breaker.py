"""A circuit breaker, which stops calls to a backend that keeps failing, and lets a trial call through at intervals."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

_FAILURES_TO_OPEN = 3
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 4.0
_WHOLE = ""
_SHARED = {"remove": "save", "prefetch": "load"}  # these are too rare or too slow to close a circuit of their own


@dataclass
class _Circuit:
    failures: int = 0
    pause: float = _FIRST_PAUSE
    next_trial: float = 0.0

    @property
    def is_open(self) -> bool:
        return self.failures >= _FAILURES_TO_OPEN


class Breaker:
    """Opens after three failures in a row. While it is open, it admits one trial call after each pause.

    Each kind of call has its own circuit, since a store may answer lookups while its loads hang. Failed lookups and
    loads also open a circuit for the whole backend. Failed saves do not, since a store that cannot be written can still
    serve hits. A prefetch is never a trial, and its outcome does not count.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._circuits: dict[str, _Circuit] = defaultdict(_Circuit)

    def is_open(self, verb: str | None = None) -> bool:
        """Say whether calls of `verb`, or of any kind, are being refused."""
        return bool(self._circuits) and any(each.is_open for each in self._of(verb))

    def admits(self, verb: str, seconds: float) -> bool:
        """Say whether to make a call that may take `seconds`. A trial that never ends does not block the next one."""
        if not self._circuits:
            return True
        with self._lock:
            now, circuits = self._clock(), [circuit for circuit in self._of(verb) if circuit.is_open]
            if any(now < circuit.next_trial or verb == "prefetch" for circuit in circuits):
                return False
            for circuit in circuits:
                circuit.pause = min(2 * circuit.pause, _LONGEST_PAUSE)
                circuit.next_trial = now + seconds + circuit.pause
            return True

    def succeeded(self, verb: str = _WHOLE) -> bool:
        """Close the circuits of `verb`, and say whether one was open."""
        if not self._circuits or verb == "prefetch":
            return False
        with self._lock:
            was_open = self.is_open(verb)
            self._circuits.pop(_SHARED.get(verb, verb), None)
            self._circuits.pop(_WHOLE, None)
        return was_open

    def failed(self, verb: str) -> None:
        with self._lock:
            for name in () if verb == "prefetch" else (_SHARED.get(verb, verb), _WHOLE):
                circuit = self._circuits[name]
                circuit.failures += name != _WHOLE or verb in ("lookup", "load")
                circuit.next_trial = self._clock() + circuit.pause

    def trip(self) -> None:
        """Open at once, for a backend that could not even be opened."""
        with self._lock:
            circuit = self._circuits[_WHOLE]
            circuit.failures, circuit.next_trial = _FAILURES_TO_OPEN, self._clock() + circuit.pause

    def _of(self, verb: str | None) -> list[_Circuit]:
        names = (_SHARED.get(verb, verb), _WHOLE) if verb else tuple(self._circuits)
        return [circuit for name in names if (circuit := self._circuits.get(name))]
