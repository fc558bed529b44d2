"""Records which full weight digest has adopted the blocks that were stored under a sampled digest.

Each claim is a small file beside the store, so it is never evicted.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from kvconnector.base.private_folder import publish
from kvconnector.local.folder import Folder


def record(folders: Sequence[Folder], claims: Mapping[str, str]) -> bool:
    """Write each of `claims` to every one of `folders`. Returns False if one of them already has another value."""
    with ExitStack() as stack:
        places = [stack.enter_context(folder.entered()) for folder in folders]
        wanted = [(place / f"adopted-{name}", value) for name, value in claims.items() for place in places]
        # Existing records are compared first. After a reboot only the disk has one, and a conflicting claim must not be
        # written to DRAM.
        return all(_record(path, full) for path, full in sorted(wanted, key=lambda item: not item[0].exists()))


def _record(path: Path, full: str) -> bool:
    if not path.exists():
        publish(path, full.encode())
    return path.read_bytes() == full.encode()
