"""The faults. Each method does one, and says whether it found something to do it to."""

import heapq
import itertools
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import kvconnector as kvc
from kvconnector_mooncake import child
from tests.mooncake.support import children
from tests.soak.crew import SURVIVORS

_DATA = ("arena", "segment-*")
_INDEX = ("index.db", "index.db-wal", "index.db-shm")


class Faults:
    def __init__(self, random, crew, mounts, cluster, longest):
        self._longest = longest
        self._random, self._crew, self._mounts, self._cluster = random, crew, mounts, cluster
        self._endings, self._order, self._busy = [], itertools.count(), set()

    def end_those_due(self, by):
        """End the pauses, outages and full file systems whose time is up at `by`."""
        while self._endings and self._endings[0][0] <= by:
            *_, target, end = heapq.heappop(self._endings)
            end()
            self._busy.remove(target)

    def kill_worker(self):
        if (number := self._worker(spared=SURVIVORS)) is not None:
            self._crew.kill(number)
        return number is not None

    def pause_worker(self):
        if (number := self._worker()) is None:
            return False
        return self._for_a_while(number, lambda: self._crew.pause(number), lambda: self._crew.resume(number))

    def fork(self):
        return self._give("fork")

    def clear(self):
        return self._give("clear")

    def clear_command(self):
        return self._crew.run_command("clear", "--yes")

    def verify_command(self):
        return self._crew.run_command("verify", *self._random.choice(([], ["--drop"])))

    def reconnect(self):
        return self._give("reconnect", spared=SURVIVORS[:1])

    def fill_tmpfs(self):
        return self._fill(self._mounts["dram"])

    def fill_disk(self):
        return self._fill(self._mounts["disk"])

    def flip_data(self):
        return self._harm(_DATA, self._flip)

    def cut_data(self):
        return self._harm(_DATA, self._cut)

    def delete_data(self):
        return self._harm(_DATA, os.unlink)

    def flip_index(self):
        return self._harm(_INDEX, self._flip)

    def cut_index(self):
        return self._harm(_INDEX, self._cut)

    def delete_index(self):
        return self._harm(_INDEX, os.unlink)

    def delete_lock_file(self):
        return self._harm(["owner-*"], os.unlink)

    def wipe_folder(self):
        return self._harm(_INDEX, lambda path: shutil.rmtree(path.parents[2], ignore_errors=True))

    def kill_master(self):
        return self._for_a_while("master", self._cluster.master.kill, lambda: _insist(self._cluster.restart_master))

    def kill_holder(self):
        # A new holder needs a master to join, so the master stays up until it has.
        if {"master", "holder"} & self._busy:
            return False
        self._cluster.holder.kill()
        _insist(self._cluster.restart_holder)
        return True

    def pause_master(self):
        return self._pause("master", self._cluster.master.pid)

    def pause_holder(self):
        return self._pause("holder", self._cluster.holder.pid)

    def kill_client(self):
        if pid := self._client():
            _signal(pid, signal.SIGKILL)
        return bool(pid)

    def pause_client(self):
        return bool(pid := self._client()) and self._pause(f"client {pid}", pid)

    def _worker(self, spared=()):
        free = [number for number in self._crew.processes if number not in {*spared, *self._busy}]
        return self._random.choice(free) if free else None

    def _client(self):
        if (number := self._worker()) is None:
            return None
        return min(filter(_is_client, children(self._crew.processes[number].pid)), default=None)

    def _give(self, order, spared=()):
        return (number := self._worker(spared)) is not None and self._crew.order(number, order)

    def _pause(self, target, pid):
        return self._for_a_while(target, lambda: _signal(pid, signal.SIGSTOP), lambda: _signal(pid, signal.SIGCONT))

    def _for_a_while(self, target, begin, end):
        """Other faults go on meanwhile. Most whiles are short, and a few are the longest."""
        if target in self._busy:
            return False
        seconds = self._longest if self._random.random() < 0.12 else self._random.uniform(0.01, self._longest / 6)
        self._busy.add(target)
        begin()
        heapq.heappush(self._endings, (time.monotonic() + seconds, next(self._order), target, end))
        return True

    def _fill(self, mount):
        def fill():
            with (mount / "ballast").open("wb", buffering=0) as file, suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))

        return self._for_a_while(mount, fill, (mount / "ballast").unlink)

    def _harm(self, patterns, harm):
        with suppress(FileNotFoundError):  # the store moves on meanwhile
            mount = self._random.choice(list(self._mounts.values()))
            if files := sorted(path for pattern in patterns for path in mount.glob(f"store/*/v1-*/{pattern}")):
                return harm(self._random.choice(files)) is not False
        return False

    def _flip(self, path):
        flipped = False
        with path.open("r+b", buffering=0) as file, suppress(OSError):  # a hole in a full file system takes no byte
            size = os.fstat(file.fileno()).st_size
            for _ in range(self._random.choice((1, 4, 64)) if size else 0):
                offset = self._random.randrange(size)
                for byte in os.pread(file.fileno(), 1, offset):
                    flipped |= bool(os.pwrite(file.fileno(), bytes([byte ^ 1 << self._random.randrange(8)]), offset))
        return flipped

    def _cut(self, path):
        if size := path.stat().st_size:
            os.truncate(path, self._random.choice((0, self._random.randrange(size))))
        return bool(size)


def _is_client(pid):
    """A worker's own forks are its children too."""
    with suppress(OSError):
        return os.fsencode(child.__file__) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")


def _signal(pid, which):
    with suppress(ProcessLookupError):
        os.kill(pid, which)


def _insist(restart):
    """A client's outgoing connection may sit on the server's port for a moment."""
    for _ in range(20):
        with suppress(kvc.BackendUnavailable, OSError):
            return restart()
        time.sleep(0.5)
    return restart()
