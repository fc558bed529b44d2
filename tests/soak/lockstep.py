"""The conductor: it lets one process run at a time, in an order drawn from the seed, and keeps the simulated clock."""

import ctypes
import os
import random
import select
from dataclasses import dataclass, field
from math import inf
from multiprocessing.connection import Listener

from tests.soak import scheduler
from tests.soak.crew import PROCESSES, Crew
from tests.soak.worker import HUNG

_MEAN_POINTS = 8  # in a turn
_LONGEST_AIM = 0.2  # seconds for which a fault waits for a worker to reach the kind of point that was drawn


class Stuck(Exception):
    """A process neither ended its turn nor died."""


@dataclass(eq=False)
class _Player:
    """A worker, a command or a forked child."""

    name: str
    connection: object
    pidfd: int
    process: object = None  # a forked child has none
    wakes: float = 0
    at: str | None = None
    stall: float = 0
    copies_until: float = 0  # one of its threads is stalled in a copy until then
    orders: list = field(default_factory=list)


class LockstepCrew(Crew):
    """Whenever this process runs, every other one stands at a counted point, most often in the middle of a call."""

    def __init__(self, ledger, settings, conditions):
        self._now, self._players, self._enrolled = 0.0, [], 0
        self._random = random.Random(f"{conditions.seed} turns")
        self._listener = Listener(str(ledger.folder / "conductor"))
        # Only one process runs at a time, and waking the next one on another core would take longer than its turn.
        self._cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [ctypes.CDLL(None).sched_getcpu()])
        super().__init__(ledger, [each | {"threads": 1} for each in settings], conditions)

    def now(self):
        return self._now

    def wait(self, seconds):
        end = self._now + seconds
        while self._now < end:
            self._next_turn(end)

    def aim(self, number, points):
        kind, end, player = self._random.choice(points), self._now + _LONGEST_AIM, self._player(number)
        while player in self._players and player.at != kind and self._now < end:
            self._next_turn(end, {player: kind})

    def stall(self, number, seconds):
        """Hold one thread of a worker where it stands, as a slow disk would, while its other threads go on."""
        if not (player := self._player(number)) or player.at not in scheduler.POINTS or player.stall:
            return False
        player.stall = seconds
        return True

    def close(self):
        super().close()
        self._listener.close()
        os.sched_setaffinity(0, self._cores)

    def _await_all(self):
        end = self._now + 2 * HUNG
        while self._players and self._now < end:
            self._next_turn(end)
        if self._players:
            raise Stuck(f"{self._players[0].name} did not end")

    def _kill(self, number):
        if player := self._player(number):
            super()._kill(number)
            self._bury(player)

    def _send(self, number, order):
        if player := self._player(number):
            player.orders.append(order)
            player.wakes = 0

    def _signal(self, number, which):
        """A paused worker just gets no turn."""

    def _launch(self, name, target, *arguments, orders=False):
        given = (self._listener.address, target, orders, *arguments)
        process = PROCESSES.Process(target=scheduler.run, args=given, daemon=True)
        process.start()
        self._enrol(name, process)
        return process, None

    def _player(self, number):
        return next((player for player in self._players if player.process is self.processes[number]), None)

    def _enrol(self, name, process=None):
        connection = self._listener.accept()
        os.sched_setaffinity(pid := connection.recv(), os.sched_getaffinity(0))
        self._players.append(_Player(name, connection, os.pidfd_open(pid), process))
        self._enrolled += 1
        connection.send(f"{self.conditions.seed} process {self._enrolled}")

    def _next_turn(self, end, stop_at=None):
        """Give a turn to a process that has something to do, or else move the clock on, at most to `end`."""
        paused = [self.processes[number] for number in self.paused]
        awake = [player for player in self._players if player.process not in paused]
        if not (due := [player for player in awake if player.wakes <= self._now]):
            self._move_clock(min(end, min((player.wakes for player in awake), default=inf)))
            return
        player, points = self._random.choice(due), 1 + int(self._random.expovariate(1 / _MEAN_POINTS))
        turn = scheduler.Turn(self._now, points, (stop_at or {}).get(player), player.stall, player.orders)
        if player.stall and player.at in scheduler.IN_COPY:
            player.copies_until = max(player.copies_until, self._now + player.stall)
        player.stall, player.orders = 0, []
        try:
            player.connection.send(turn)
            if not player.connection.poll(HUNG):
                raise Stuck(f"{player.name} did not end its turn")
            report = player.connection.recv()
        except (EOFError, ConnectionError):
            self._bury(player)
            return
        self._move_clock(report.now)
        player.wakes, player.at = report.wakes, report.at
        self.ledger.log(f"{self._now:.6f} {player.name}: {player.at or 'waits'}")
        if player.at == "fork":
            self._enrol(f"child of {player.name}")

    def _move_clock(self, now):
        """A call has to wait for a copy that has begun, so a stall in one counts as a pause of its worker."""
        for player in self._players:
            if (stalled := min(now, player.copies_until) - self._now) > 0:
                number = next(number for number, process in self.processes.items() if process is player.process)
                self.rows[number][-1]["paused"] += stalled
        self._now = now

    def _bury(self, player):
        """Wait until the kernel has released all that the process held."""
        select.select([player.pidfd], [], [])
        if player.process:
            player.process.join()
        os.close(player.pidfd)
        player.connection.close()
        self._players.remove(player)
        self.ledger.log(f"{self._now:.6f} {player.name}: ended")
