"""The worker processes, as the campaign starts, kills, pauses and watches them."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from math import inf

from tests.soak import command
from tests.soak.ledger import TIERS, own_time
from tests.soak.worker import HUNG, Worker

# A fork server spares each new worker the imports, which would take most of the campaign's time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.soak.preload"])
SURVIVORS = (0, 1)  # never killed, so that growth has time to show. Worker 0 also keeps its first connector.


class Crew:
    """Its processes run freely, on the real clock."""

    def __init__(self, ledger, settings, conditions, *, allowed=inf, watched=()):
        """Each caller serves `allowed` requests. The workers in `watched` get ready to be watched for growth."""
        self.ledger, self.rows, self.conditions = ledger, ledger.rows(), conditions
        self._settings, self._watched = settings, watched
        self._started, self._commands, self._orders, self.processes, self.paused = [], [], {}, {}, {}
        self._given = {}  # each worker's last order, and how many like it were done before
        self.allow(allowed)
        for number in range(ledger.workers):
            self._start(number)

    def now(self):
        return time.monotonic()

    def wait(self, seconds):
        time.sleep(seconds)

    def aim(self, number, points):
        """Let a worker run on to one of these kinds of point, for a fault. On the real clock that is left to chance."""

    def allow(self, requests):
        self.rows["allowed"][:, -1] = requests

    @property
    def is_idle(self):
        """Whether every request that is allowed has been served, and every order and command carried out."""
        served = (self.rows["served"][:, :-1] >= self.rows["allowed"][:, -1:]).all()
        return served and not self._busy() and not any(process.is_alive() for process in self._commands)

    @property
    def loads(self):
        return int(sum(self.rows[tier].sum() for tier in TIERS))

    def order(self, number, order):
        """Give an order, unless the worker has yet to carry out the last one, or one like it is under way."""
        busy = self._busy()
        if number in busy or any(self._given[other][0] == order for other in busy):
            return False
        self._given[number] = order, float(self.rows[number][-1][order])
        self._send(number, order)
        return True

    def run_command(self, *arguments):
        """Start `kvconnector` with the first worker's settings, unless two are running."""
        if sum(process.is_alive() for process in self._commands) >= 2:
            return False
        given = (self.ledger, self._settings[0], arguments, self.conditions.may_find_damage)
        self._commands.append(self._launch(" ".join(arguments), command.run, *given)[0])
        return True

    def kill_command(self):
        for process in self._commands:
            if process.is_alive():
                process.kill()
                process.join()
                self._commands.remove(process)
                return True
        return False

    def kill(self, number):
        self.look()
        self._kill(number)
        self.rows[number]["due"] = 0
        self._given.pop(number, None)
        self._start(number)

    def pause(self, number):
        self.paused[number] = self.now()
        self._signal(number, signal.SIGSTOP)

    def resume(self, number):
        self.rows[number][-1]["paused"] += self.now() - self.paused.pop(number)
        self._signal(number, signal.SIGCONT)

    def look(self):
        """Report workers that died by themselves, and return how late the latest call was or by now is."""
        latest = self.rows["latest"].max()
        for number, process in self.processes.items():
            if process.exitcode:
                self.ledger.write("findings", f"crash: worker {number} ended with {process.exitcode}")
            elif number not in self.paused:
                # The clock is read first, or a call that ends meanwhile would seem later than it was.
                now = own_time(self.rows[number], self.now)
                latest = max([latest, *(now - due for due in self.rows[number]["due"].tolist() if due)])
        return float(latest)

    def finish(self):
        """Have every worker close its connector and end, and wait for the forks that killed ones left."""
        for number in self.processes:
            self._send(number, "stop")
        self._await_all()
        for process in self._commands:
            process.join()
            if process.exitcode:
                self.ledger.write("findings", f"crash: a command ended with {process.exitcode}")
        for pid in self._started:
            with suppress(ChildProcessError):
                while True:  # the campaign is the first process of its namespace, so orphans are its children
                    if code := os.waitstatus_to_exitcode(os.waitpid(-pid, 0)[1]):
                        self.ledger.write("findings", f"crash: a forked child ended with {code}")

    def close(self):
        for process in self.processes.values():
            process.kill()

    def _await_all(self):
        for number, process in self.processes.items():
            process.join(2 * HUNG)
            if process.is_alive():
                self.ledger.write("findings", f"hang: worker {number} did not close")
                self._signal(number, signal.SIGALRM)  # which prints its threads
                process.join()

    def _kill(self, number):
        self.processes[number].kill()
        self.processes[number].join()

    def _busy(self):
        return [number for number, (order, count) in self._given.items() if self.rows[number][-1][order] == count]

    def _send(self, number, order):
        with suppress(BrokenPipeError):  # `look` reports the death
            self._orders[number].send(order)

    def _signal(self, number, which):
        with suppress(ProcessLookupError):
            os.kill(self.processes[number].pid, which)

    def _start(self, number):
        worker = Worker(self.ledger, number, self._settings[number], self.conditions, number in self._watched)
        self.processes[number], self._orders[number] = self._launch(f"worker {number}", worker.run, orders=True)
        self._started.append(self.processes[number].pid)

    def _launch(self, name, target, *arguments, orders=False):
        """Return a new process and the way to send it `orders`, which it gets as its first argument."""
        theirs, ours = PROCESSES.Pipe(duplex=False)
        with theirs:
            process = PROCESSES.Process(name=name, target=target, args=(theirs,) * orders + arguments, daemon=True)
            process.start()
        return process, ours
