"""Says what is wrong with the place of a tier's folder, in the same words for `connect` and for `doctor`."""

import os
from collections.abc import Iterator
from pathlib import Path

from kvconnector.base import cgroups, defaults, mounts, units
from kvconnector.base.private_folder import is_writable
from kvconnector.local.folder import Folder

ENLARGE = "enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with medium: Memory)"
_TOO_SMALL = 256 << 20  # a few thousand tokens of a mid-sized model


def obstacle(folder: Folder) -> str | None:
    """Return why an engine goes without the tier in `folder`, with the remedy, or None if it can have it.

    A chosen folder that this user may not write to is no such case, but a mistake in the settings.
    """
    place = mounts.nearest_existing(folder.path)
    if os.statvfs(place).f_flag & os.ST_RDONLY:
        cause = f"{str(folder.root)!r} is on a read-only file system"
    elif folder.is_chosen:
        return None
    elif not is_writable(place):
        cause = f"user {folder.audience.user} cannot write to {str(place)!r}"
    elif place != folder.path and (kind := mounts.kind_of(place)) in mounts.ON_A_NETWORK:
        cause = f"{str(place)!r} is on {kind}, where other machines would damage its index"
    else:
        return None
    wanted = "a writable tmpfs" if folder.tier == "dram" else "a writable folder on a local disk"
    return given_up(folder, f"{cause}: set {folder.variable} to {wanted}")


def given_up(folder: Folder, cause: object) -> str:
    return f"there is no {folder.tier} tier, because {cause}, or turn it off with {folder.size_variable}=0"


def drawbacks(folder: Folder, unchosen_capacity: int | None) -> Iterator[str]:
    """Yield a warning for each thing that the tier loses by being in `folder`.

    `unchosen_capacity` is its capacity, unless the user has set one.
    """
    place, in_dram = mounts.nearest_existing(folder.path), folder.tier == "dram"
    where, size_variable = folder.label, folder.size_variable
    if folder.is_displaced and os.path.lexists(taken := _taken(folder)):
        remedy = "give all the same KVC_GROUP" if folder.audience.group is None else "open that folder to the group"
        yield (
            f"{str(taken)!r} belongs to another user, so the {folder.tier} tier is a separate one in "
            f"{str(folder.path)!r}: to share one between users {remedy}; if that user has gone, delete theirs"
        )
    if (kind := mounts.kind_of(place)) in mounts.ON_A_NETWORK:
        yield f"{where} is on {kind}, where its index is not safe: set {folder.variable} to a local folder"
    if unchosen_capacity is None or unchosen_capacity >= _TOO_SMALL:
        return
    if (defaults.default_dram_size if in_dram else defaults.default_disk_size)(place) >= _TOO_SMALL:
        cause = f"an earlier process gave it that size: set {size_variable}"
    elif in_dram and cgroups.memory_bytes() // 4 < _TOO_SMALL:
        cause = f"there is little memory: raise the container's limit, and set {size_variable}"
    else:
        cause = f"its file system is small: {ENLARGE if in_dram else 'free some space'}, and set {size_variable}"
    yield f"{where} takes only {units.size(unchosen_capacity)}, as {cause}"


def _taken(folder: Folder) -> Path:
    """Return the first folder on the usual path for which another stands in."""
    usual = folder.audience.usual(folder.root, folder.tier)
    return next(each for each in (*reversed(usual.parents), usual) if not folder.path.is_relative_to(each))
