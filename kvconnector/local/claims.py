"""The embedded store's record of which full digest has adopted each sampled one. It is a file, so is never evicted."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


def record(folders: Sequence[Path], claims: Mapping[str, str]) -> bool:
    """Record each claim in every tier's folder, and say whether no other value was there first."""
    wanted = [(folder / f"adopted-{name}", value) for name, value in claims.items() for folder in folders]
    # The existing records come first: after a reboot only the disk has one, and DRAM must not get a rival.
    return all(_record(path, full) for path, full in sorted(wanted, key=lambda item: not item[0].exists()))


def _record(path: Path, full: str) -> bool:
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(full.encode())
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # the first link wins, and appears whole
    return path.read_bytes() == full.encode()
