"""The worker processes, as the campaign starts, kills, pauses and watches them."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

from tests.soak import command
from tests.soak.ledger import TIERS, own_time
from tests.soak.worker import HUNG, Worker

# A fork server spares each new worker the imports, which would take most of the campaign's time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.soak.command", "kvconnector.local.backend", "kvconnector_mooncake"])
SURVIVORS = (0, 1)  # never killed, so that growth has time to show. Worker 0 also keeps its first connector.


class Crew:
    def __init__(self, ledger, seed, settings, *, verified, may_find_damage):
        self._may_find_damage, self._commands = may_find_damage, []
        self.ledger, self.rows = ledger, ledger.rows()
        self._seed, self._settings, self._verified = seed, settings, verified
        self._started, self._orders, self.processes, self.paused = [], {}, {}, {}
        self._given = {}  # each worker's last order, and how many like it were done before
        for number in range(ledger.workers):
            self._start(number)

    @property
    def loads(self):
        return int(sum(self.rows[tier].sum() for tier in TIERS))

    def order(self, number, order):
        """Give an order, unless the worker has yet to carry out the last one, or one like it is under way."""
        busy = [other for other, (kind, count) in self._given.items() if self.rows[other][-1][kind] == count]
        if number in busy or any(self._given[other][0] == order for other in busy):
            return False
        self._given[number] = order, float(self.rows[number][-1][order])
        self._send(number, order)
        return True

    def run_command(self, *arguments):
        """Start `kvconnector` with the first worker's settings, unless two are running."""
        if sum(process.is_alive() for process in self._commands) >= 2:
            return False
        given = (self.ledger, self._settings[0], arguments, self._may_find_damage)
        self._commands.append(PROCESSES.Process(target=command.run, args=given, daemon=True))
        self._commands[-1].start()
        return True

    def kill(self, number):
        self.look()
        self.processes[number].kill()
        self.processes[number].join()
        self.rows[number]["due"] = 0
        self._given.pop(number, None)
        self._start(number)

    def pause(self, number):
        self.paused[number] = time.monotonic()
        self._signal(number, signal.SIGSTOP)

    def resume(self, number):
        self.rows[number][-1]["paused"] += time.monotonic() - self.paused.pop(number)
        self._signal(number, signal.SIGCONT)

    def look(self):
        """Report workers that died by themselves, and return how late the latest call was or by now is."""
        latest = self.rows["latest"].max()
        for number, process in self.processes.items():
            if process.exitcode:
                self.ledger.write("findings", f"crash: worker {number} ended with {process.exitcode}")
            elif number not in self.paused:
                now = own_time(self.rows[number])  # first, or a call that ends meanwhile would seem later than it was
                latest = max([latest, *(now - due for due in self.rows[number]["due"].tolist() if due)])
        return float(latest)

    def finish(self):
        """Have every worker close its connector and end, and wait for the forks that killed ones left."""
        for number in self.processes:
            self._send(number, "stop")
        for number, process in self.processes.items():
            process.join(2 * HUNG)
            if process.is_alive():
                self.ledger.write("findings", f"hang: worker {number} did not close")
                self._signal(number, signal.SIGALRM)  # which prints its threads
                process.join()
        for process in self._commands:
            process.join()
            if process.exitcode:
                self.ledger.write("findings", f"crash: a command ended with {process.exitcode}")
        for pid in self._started:
            with suppress(ChildProcessError):
                while True:  # the campaign is the first process of its namespace, so orphans are its children
                    if code := os.waitstatus_to_exitcode(os.waitpid(-pid, 0)[1]):
                        self.ledger.write("findings", f"crash: a forked child ended with {code}")

    def _send(self, number, order):
        with suppress(BrokenPipeError):  # `look` reports the death
            self._orders[number].send(order)

    def _signal(self, number, which):
        with suppress(ProcessLookupError):
            os.kill(self.processes[number].pid, which)

    def _start(self, number):
        seed = f"{self._seed} {len(self._started)}"
        worker = Worker(self.ledger, number, seed, self._settings[number], self._verified, number in SURVIVORS)
        theirs, self._orders[number] = PROCESSES.Pipe(duplex=False)
        process = self.processes[number] = PROCESSES.Process(target=worker.run, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self._started.append(process.pid)
