"""The faults. Each method does one, and says whether it found something to do it to."""

import heapq
import itertools
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import kvconnector as kvc
from kvconnector_mooncake import child
from tests.plugins.mooncake.support import children
from tests.soak import audit, objects, retention
from tests.soak.crew import SURVIVORS
from tests.soak.scheduler import BEFORE_COPY, POINTS
from tests.soak.workload import TIMEOUT

_DATA = ("arena", "segment-*")
_INDEX = ("index.db", "index.db-wal", "index.db-shm")


class Faults:
    def __init__(self, random, crew, mounts, server, longest):
        self._longest = longest
        self._random, self._crew, self._mounts, self._server = random, crew, mounts, server
        self._endings, self._order, self._busy = [], itertools.count(), set()
        self.target = ""  # of the last fault, for the log

    def inject(self, kind):
        self.target = ""
        return getattr(self, kind)()

    @property
    def are_over(self):
        return not self._endings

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

    def stall_thread(self):
        if (number := self._worker()) is None:
            return False
        return self._crew.stall(number, min(self._longest, self._random.uniform(0.01, 2 * self._longest)))

    def overtake_threads(self):
        """Stall threads that are about to copy, and clear the store, so that other blocks take the slots they know."""
        stalled = []
        for _ in self._crew.processes:
            number = self._worker(spared=stalled, points=BEFORE_COPY)
            if number is not None and self._crew.stall(number, self._random.choice((0.7, 1.1)) * TIMEOUT):
                stalled.append(number)
        return bool(stalled) and self._crew.order(min(stalled), "clear")

    def fork(self):
        return self._give("fork")

    def clear(self):
        return self._give("clear")

    def clear_command(self):
        return self._crew.run_command("clear", "--yes")

    def clear_salt_command(self):
        return self._crew.run_command("clear", "--salt", retention.SALT, "--yes")

    def expire_command(self):
        return self._crew.run_command("expire")

    def resize_command(self):
        sizes = (f"--{tier}={cap // self._random.choice((1, 1, 2))}" for tier, cap in audit.CAPS.items())
        return self._crew.run_command("resize", *sizes)

    def kill_command(self):
        self._random.choice((self.clear_salt_command, self.expire_command, self.resize_command))()
        self._crew.wait(self._random.uniform(0, 0.15))
        return self._crew.kill_command()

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

    def flip_arena(self):
        """A few flips seldom reach a block that is in use or on its way to the disk, so flip a bit in most pages."""
        return self._harm(["arena"], lambda path: self._flip(path, path.stat().st_size // 2048), tiers=["dram"])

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

    def flip_objects(self):
        return self._harm_objects(lambda path, _: self._flip(path))

    def cut_objects(self):
        return self._harm_objects(lambda path, _: self._cut(path))

    def delete_objects(self):
        return self._harm_objects(lambda path, _: path.unlink())

    def hang_objects(self):
        """The store answers nobody until every deadline is well past."""
        (marker := objects.folder_beside(self._mounts["dram"] / "store").with_name(objects.HUNG)).touch()
        self._crew.wait(1.8 * TIMEOUT)
        marker.unlink()
        return True

    def mix_up_objects(self):
        return self._harm_objects(lambda path, other: path.write_bytes(other))

    def kill_master(self):
        return self._for_a_while("master", self._server.master.kill, lambda: _insist(self._server.restart_master))

    def kill_holder(self):
        # A new holder needs a master to join, so the master stays up until it has.
        if {"master", "holder"} & self._busy:
            return False
        self._server.holder.kill()
        _insist(self._server.restart_holder)
        return True

    def pause_master(self):
        return self._pause("master", self._server.master.pid)

    def pause_holder(self):
        return self._pause("holder", self._server.holder.pid)

    def kill_client(self):
        if pid := self._client():
            _signal(pid, signal.SIGKILL)
        return bool(pid)

    def pause_client(self):
        return bool(pid := self._client()) and self._pause(f"client {pid}", pid)

    def _worker(self, spared=(), points=POINTS):
        free = [number for number in self._crew.processes if number not in {*spared, *self._busy}]
        if not free:
            return None
        self._crew.aim(number := self._random.choice(free), points)
        self.target = f"worker {number}"
        return number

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
        heapq.heappush(self._endings, (self._crew.now() + seconds, next(self._order), target, end))
        return True

    def _fill(self, mount):
        def fill():
            with (mount / "ballast").open("wb", buffering=0) as file, suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))

        return self._for_a_while(mount, fill, (mount / "ballast").unlink)

    def _harm(self, patterns, harm, tiers=None):
        with suppress(FileNotFoundError):  # the store moves on meanwhile
            mount = self._mounts[self._random.choice(tiers or list(self._mounts))]
            if files := sorted(path for pattern in patterns for path in mount.glob(f"store/*/v*-*/{pattern}")):
                path = self._random.choice(files)
                self.target = f"{mount.name} {path.name}"
                return harm(path) is not False
        return False

    def _harm_objects(self, harm):
        """Call `harm` with a few objects' paths, and with the content of another object."""
        folder = objects.folder_beside(self._mounts["dram"] / "store")
        names = sorted(os.listdir(folder))
        other = (folder / self._random.choice(names)).read_bytes() if names else None
        for name in self._random.sample(names, min(len(names), 8)):
            harm(folder / name, other)
        return bool(names)

    def _flip(self, path, bits=0):
        flipped = False
        with path.open("r+b", buffering=0) as file, suppress(OSError):  # a hole in a full file system takes no byte
            size = os.fstat(file.fileno()).st_size
            for _ in range((bits or self._random.choice((1, 4, 64))) if size else 0):
                offset = self._random.randrange(size)
                for byte in os.pread(file.fileno(), 1, offset):
                    flipped |= bool(os.pwrite(file.fileno(), bytes([byte ^ 1 << self._random.randrange(8)]), offset))
        return flipped

    def _cut(self, path):
        if size := path.stat().st_size:
            os.truncate(path, self._random.choice((0, self._random.randrange(size))))
        return bool(size)


@contextmanager
def tmpfs(folder):
    """Mount a file system that is small enough to fill."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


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
