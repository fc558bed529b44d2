"""Lists this process's mounts, and tells which kind of file system a folder is on."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

IN_MEMORY = frozenset({"tmpfs", "ramfs", "hugetlbfs"})
ON_A_NETWORK = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "afs"}
    | {f"fuse.{name}" for name in ("glusterfs", "sshfs", "ceph-fuse", "juicefs", "gcsfuse", "s3fs", "rclone")}
)


class Mount(NamedTuple):
    """The folder `root` of a file system of this `kind`, mounted at `point`."""

    device: str  # as major:minor
    root: Path
    point: Path
    kind: str
    options: list[str]


def listed() -> list[Mount]:
    """Return the mounts, earliest first."""
    found = []
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            fields = [os.fsdecode(re.sub(rb"\\([0-7]{3})", _unescaped, field)) for field in line.split(b" ")]
            found.append(Mount(fields[2], Path(fields[3]), Path(fields[4]), fields[-3], fields[-1].split(",")))
    return found


def nearest_existing(path: Path) -> Path:
    """Return the folder on whose file system `path` is, or would be made."""
    return next(filter(os.path.isdir, (path, *path.parents)))


def kind_of(folder: Path) -> str | None:
    """Return the type of the folder's file system. Of two mounts on the same path, the later one counts."""
    real, kinds = Path(os.path.realpath(folder)), {mount.point: mount.kind for mount in listed()}
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), None)


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)])
