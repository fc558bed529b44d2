"""Appends requests to the file that KVC_TRACE_FILE names, which several processes may share.

Beside the trace are its secret key (`.key`), the file that its writers lock (`.lock`) and the previous trace (`.1`).
"""

import errno
import fcntl
import hashlib
import os
import secrets
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

LINE_START = b'{"trace_block_size":'
"""How every recorded line begins. `replay` knows a line that was cut short by it."""

MOST_BYTES = 120 << 20  # so that a full file is within the limits of `replay`
MOST_BLOCKS = 1 << 19  # of one request, whose line is then within them too

_ID_BYTES = 6  # tools that read numbers as doubles keep these exact
_CLAIM = struct.Struct("<8sII")  # a prompt, the kind of process that records it, and when that last saw it
_BUCKETS, _WAYS = 8192, 4
_CLAIM_SECONDS = 600


class TraceFile:
    """The methods block, and raise `OSError`. No file stays open between them, so the trace can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, prompt: bytes, role: int) -> bool:
        """Return whether the processes with this `role` record the requests for `prompt`.

        An engine's ranks all see each request, and have different roles. The first to see a prompt records its
        requests, until it has seen none for ten minutes. The same rank of another replica has the same role.
        """
        with self._locked() as (lock, secret):
            name, now = hashlib.blake2b(prompt, key=secret, digest_size=8).digest(), int(time.time())
            size = _WAYS * _CLAIM.size
            offset = int.from_bytes(name, "little") % _BUCKETS * size
            claims = list(_CLAIM.iter_unpack(os.pread(lock, size, offset).ljust(size, b"\0")))
            way = min(range(_WAYS), key=lambda way: (claims[way][0] != name, claims[way][2]))
            claimed, owner, seen = claims[way]
            if claimed == name and owner != role and now - seen < _CLAIM_SECONDS:
                return False
            os.pwrite(lock, _CLAIM.pack(name, role, now), offset + way * _CLAIM.size)
            return True

    def append(self, model: bytes, keys: Sequence[bytes], prompt_blocks: int, block_size: int, arrived: float) -> None:
        """Write the line of a request that came at the time `arrived`. The `keys` after its prompt's are generated."""
        with self._locked() as (_, secret):
            keyed = hashlib.blake2b(model, key=secret, digest_size=_ID_BYTES)
        ids = []
        for key in keys[:MOST_BLOCKS]:
            (digest := keyed.copy()).update(key)
            ids.append(str(int.from_bytes(digest.digest(), "little")))
        prompt_blocks = min(prompt_blocks, len(ids))
        line = (
            f'{LINE_START.decode()}{block_size},"timestamp":{arrived * 1000:.3f},'
            f'"input_length":{prompt_blocks * block_size},"hash_ids":[{",".join(ids[:prompt_blocks])}],'
            f'"output_hash_ids":[{",".join(ids[prompt_blocks:])}]}}\n'
        ).encode()
        with self._locked():
            if not self._write(line):
                self.path.replace(self._beside("1"))
                self._write(line)

    def _write(self, line: bytes) -> bool:
        """Append all of `line`, or none of it. Returns False if the file has no room for it."""
        with _opened(self.path) as file:
            size = os.fstat(file).st_size
            if size and size + len(line) >= MOST_BYTES:
                return False
            is_torn = size and os.pread(file, 1, size - 1) != b"\n"  # its writer was killed
            _write_all(file, b"\n" + line if is_torn else line, size)
            return True

    @contextmanager
    def _locked(self) -> Iterator[tuple[int, bytes]]:
        """Yield the locked file and the secret key, which is made if there is none."""
        self._check_is_a_trace()
        with _opened(self._beside("lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                with _opened(self._beside("key")) as file:
                    if len(secret := os.read(file, 64)) < 32:
                        _write_all(file, secret := secrets.token_hex(32).encode(), 0)
                yield lock, secret
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile

    def _check_is_a_trace(self) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(self.path.lstat().st_mode):
                raise OSError(errno.EINVAL, "it is a folder, a link or a device, and not a file")
            with self.path.open("rb", buffering=0) as file:
                if not LINE_START.startswith(file.read(len(LINE_START)).partition(b"\n")[0]):
                    raise OSError(errno.EEXIST, "it holds something other than a recorded trace")

    def _beside(self, suffix: str) -> Path:
        return Path(f"{self.path}.{suffix}")


def _write_all(file: int, content: bytes, offset: int) -> None:
    """Write `content` at `offset`. If that fails, the file ends there."""
    try:
        written = 0
        while written < len(content):
            written += os.pwrite(file, content[written:], offset + written)
    except OSError:
        os.ftruncate(file, offset)
        raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        seen = os.fstat(file)
        if seen.st_uid != os.geteuid():  # its owner could have chosen the key
            raise OSError(errno.EACCES, f"{path.name!r} belongs to another user")
        if stat.S_IMODE(seen.st_mode) != 0o600:
            os.fchmod(file, 0o600)
        yield file
    finally:
        os.close(file)
