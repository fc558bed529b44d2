"""Records which full weight digest has adopted the blocks that were stored under a sampled digest.

Each claim is a small file beside the store, so it is never evicted.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


def record(folders: Sequence[Path], claims: Mapping[str, str]) -> bool:
    """Write each of `claims` to every one of `folders`. Returns False if one of them already has another value."""
    wanted = [(folder / f"adopted-{name}", value) for name, value in claims.items() for folder in folders]
    # Existing records are compared first. After a reboot only the disk has one, and a conflicting claim must not be
    # written to DRAM.
    return all(_record(path, full) for path, full in sorted(wanted, key=lambda item: not item[0].exists()))


def _record(path: Path, full: str) -> bool:
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(full.encode())
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # only the first link succeeds, and its file is already complete
    return path.read_bytes() == full.encode()
