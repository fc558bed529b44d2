"""Mounts a folder through FUSE with the faults of a network file system, until its input ends. It needs root.

Usage: faulty_mount.py DATA MOUNT_POINT CACHE_SECONDS. Each line of input is a JSON object of new values for `Faults`,
and is answered with the calls so far. As on NFS, a file that is deleted while it is open cannot be read any more.
"""

import ctypes
import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import mfusepy

_SET_PARENT_DEATH_SIGNAL = 1
_STATUS = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_blocks")
_VOLUME = ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_files", "f_ffree", "f_namemax")


@dataclass
class Faults:
    latency: float = 0.0
    error: int = 0
    share: float = 1.0  # of the calls that get `error`
    failing: list = field(default_factory=list)  # the calls that can; all if it is empty
    hung: list = field(default_factory=list)
    has_links: bool = True
    clock_offset: int = 0  # nanoseconds, as is the next
    clock_tick: int = 1
    owner: int | None = None  # shown for every file, as under NFS's all_squash


class Volume(mfusepy.Operations):
    use_ns = True

    def __init__(self, data):
        self._data, self._faults, self._calls = data, Faults(), Counter()
        self._changed, self._random = threading.Condition(), random.Random(0)

    def obey(self, changes):
        with self._changed:
            vars(self._faults).update(changes)
            self._changed.notify_all()
            return dict(self._calls)

    def _enter(self, call, path=None):
        faults = self._faults
        with self._changed:
            self._calls[call] += 1
            self._changed.wait_for(lambda: call not in faults.hung)
        if faults.latency:
            time.sleep(faults.latency)
        if faults.error and call in (faults.failing or [call]) and self._random.random() < faults.share:
            raise mfusepy.FuseOSError(faults.error)
        return path and self._data + path

    def init(self, path):
        print("mounted", flush=True)

    def getattr(self, path, fh=None):
        seen, faults = os.lstat(self._enter("getattr", path)) if path else os.fstat(fh), self._faults
        changed = (seen.st_mtime_ns + faults.clock_offset) // faults.clock_tick * faults.clock_tick
        status = {name: getattr(seen, name) for name in _STATUS}
        status |= dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), changed)
        return status if faults.owner is None else status | {"st_uid": faults.owner, "st_gid": faults.owner}

    def statfs(self, path):
        seen = os.statvfs(self._enter("statfs", "/"))
        return {name: getattr(seen, name) for name in _VOLUME}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self._enter("readdir", path))]

    def mkdir(self, path, mode):
        os.mkdir(self._enter("mkdir", path), mode)

    def rmdir(self, path):
        os.rmdir(self._enter("rmdir", path))

    def chmod(self, path, mode):
        os.chmod(self._enter("chmod", path), mode)

    def chown(self, path, uid, gid):
        os.chown(self._enter("chown", path), uid, gid)

    def utimens(self, path, times=None):
        os.utime(self._enter("utimens", path))

    def unlink(self, path):
        os.unlink(self._enter("unlink", path))

    def rename(self, old, new):
        os.rename(self._enter("rename", old), self._data + new)

    def link(self, target, source):
        if not self._faults.has_links:
            raise mfusepy.FuseOSError(errno.EOPNOTSUPP)
        os.link(self._data + source, self._enter("link", target))

    def create(self, path, mode, fi=None):
        return os.open(self._enter("create", path), fi | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(self._enter("open", path), flags)

    def read(self, path, size, offset, fh):
        self._enter("read")
        if not os.fstat(fh).st_nlink:
            raise mfusepy.FuseOSError(errno.ESTALE)
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self._enter("write")
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self._enter("truncate", path), length)

    def release(self, path, fh):
        os.close(fh)


def main(data, point, cache_seconds):
    volume = Volume(data)

    def listen():
        try:
            for line in sys.stdin:
                print(json.dumps(volume.obey(json.loads(line))), flush=True)
        finally:
            subprocess.run(["umount", "--lazy", "--no-canonicalize", point], check=False)
            os._exit(0)

    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)  # so that a paused one unmounts too
    os.umask(0)
    threading.Thread(target=listen, daemon=True).start()
    caching = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), cache_seconds)
    options = {"foreground": True, "hard_remove": True, "allow_other": True, "max_idle_threads": 64, **caching}
    # With the kernel's cache, a failed read would be tried again, and ESTALE would not always reach the reader.
    mfusepy.FUSE(volume, point, direct_io=True, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
