"""Names the process that holds an index's write lock, so that an operator can resume or end it."""

import os
from contextlib import suppress
from pathlib import Path

from kvconnector.backend import printable

_WRITE_LOCK = 120  # the byte of its `-shm` file that SQLite locks for a write transaction


def name(shared_memory_file: str) -> str:
    """Return words such as `process 12 (vllm, stopped)`, or `another process` if it is in another PID namespace."""
    with suppress(OSError, IndexError, ValueError):
        seen = os.stat(shared_memory_file)
        file = f"{os.major(seen.st_dev):02x}:{os.minor(seen.st_dev):02x}:{seen.st_ino}"
        for *_, mode, pid, where, first, last in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if (mode, where) == ("WRITE", file) and int(first) <= _WRITE_LOCK <= int(last) and int(pid) > 0:
                program, _, rest = (
                    os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).partition("(")[2].rpartition(") ")
                )
                return f"process {pid} ({printable(program)}{', stopped' * (rest[0] in 'Tt')})"
    return "another process"
