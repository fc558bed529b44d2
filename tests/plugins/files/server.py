"""Gives a shared folder for the `files` backend: a plain one, or a FUSE mount of it with faults."""

import glob
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


class Folder:
    """`data` is where the files really are, and `path` is where a client finds them."""

    def __init__(self, data, path, size):
        self.data, self.path = data, path
        self.environment = {"KVC_FILES_DIR": str(path), "KVC_FILES_SIZE": str(size)}

    def packs(self):
        return sorted(self.data / path for path in glob.glob("files-*/kvp*/*/*/*", root_dir=self.data))

    def drafts(self):
        return sorted(self.data.glob("files-*/drafts/*"))

    def stored_bytes(self):
        """Return a size that packs and drafts really had at one moment, even while they are being written.

        One walk could see both an evicted file and the one that took its room. So only those count that two walks see.
        """
        first, second = self._sizes(), self._sizes()
        return sum(min(size, second[file]) for file, size in first.items() if file in second)

    def damage(self):
        """Flip a bit in every 1,000 bytes of each pack but the first 1,000, where a short pack has its header."""
        for path in self.packs():
            content = bytearray(path.read_bytes())
            content[1000::1000] = bytes(byte ^ 1 for byte in content[1000::1000])
            path.write_bytes(content)

    def _sizes(self):
        files = {}
        for folder, _, names in os.walk(self.data):
            for name in names if "/kvp" in folder or folder.endswith("/drafts") else ():
                try:
                    seen = os.stat(f"{folder}/{name}")
                except FileNotFoundError:
                    continue
                files[seen.st_ino] = (seen.st_ino, name), seen.st_size  # a link counts once, and an inode is reused
        return dict(files.values())


class Mount(Folder):
    """One host's mount. A call is named as in FUSE, such as getattr, open, read, create, write, link or rename."""

    def __init__(self, data, path, size, cache_seconds):
        super().__init__(data, path, size)
        self._cache_seconds, self._daemon = cache_seconds, None

    def start(self):
        """Mount the same data at the same path, with no faults."""
        self._unmount()
        command = [sys.executable, Path(__file__).with_name("faulty_mount.py"), self.data, self.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._daemon = subprocess.Popen([*command, str(self._cache_seconds)], text=True, **pipes)
        assert self._daemon.stdout.readline() == "mounted\n", "FUSE needs root, /dev/fuse, libfuse3 and mfusepy"

    def kill(self):
        """Leave a mount on which every call fails."""
        if daemon := self._daemon:
            self._daemon = None
            with daemon:
                daemon.kill()

    def pause(self):
        """Make every call wait, as on a hard NFS mount whose server is away. No other method works until `resume`."""
        self._daemon.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._daemon.pid, os.WSTOPPED)

    def resume(self):
        self._daemon.send_signal(signal.SIGCONT)

    def delay(self, seconds):
        self.set(latency=seconds)

    def fail(self, error, *calls, share=1.0):
        """Answer a `share` of `calls`, or of all, with the errno `error`, such as EIO, ESTALE or ENOSPC."""
        self.set(error=error, failing=calls, share=share)

    def hang(self, *calls):
        """Accept `calls` and do not answer. Until `heal`, the kernel lets no process that is in one end."""
        self.set(hung=calls)

    def heal(self):
        self.set(latency=0, error=0, hung=[])

    def calls(self):
        """Return how many calls of each kind have arrived."""
        return self.set()

    def set(self, **faults):
        """Change fields of `faulty_mount.Faults`."""
        print(json.dumps(faults), file=self._daemon.stdin, flush=True)
        return json.loads(self._daemon.stdout.readline())

    def stop(self):
        self.kill()
        self._unmount()

    def _unmount(self):
        subprocess.run(["umount", "--lazy", "--no-canonicalize", self.path], stderr=subprocess.DEVNULL, check=False)


@contextmanager
def running(folder, *, fuse=False, size="1GB", cache_seconds=0):
    """Yield a `Folder` in `folder` or, with `fuse`, a `Mount` that caches names, misses and attributes for so long.

    Several on one `folder` share their data, as several hosts do.
    """
    (data := Path(folder).resolve() / "shared").mkdir(parents=True, exist_ok=True)
    if not fuse:
        yield Folder(data, data, size)
        return
    mount = Mount(data, Path(tempfile.mkdtemp(prefix="host-", dir=data.parent)), size, cache_seconds)
    try:
        mount.start()
        yield mount
    finally:
        mount.stop()
