"""Decides a tier's capacity, from this process's settings and from what earlier processes have recorded."""

import os
from contextlib import suppress
from dataclasses import dataclass

from kvconnector.base import units
from kvconnector.base.private_folder import open_private
from kvconnector.local.folder import Folder
from kvconnector.settings import Settings


@dataclass(frozen=True)
class Wish:
    """What a process's settings say about one tier: its size, and KVC_ALLOW_SHRINK. None stands for unset."""

    size: int | None = None
    allows_shrinking: bool | None = None

    @classmethod
    def of(cls, settings: Settings, tier: str) -> "Wish":
        return cls(settings.dram_size if tier == "dram" else settings.disk_size, settings.allow_shrink)

    def as_allowed_in(self, folder: Folder) -> "Wish":
        """Return this wish, with the rule that is recorded in `folder` if it has none of its own."""
        if self.allows_shrinking is not None:
            return self
        with suppress(OSError), folder.entered() as inside:
            return Wish(self.size, not (inside / "no-shrinking").exists())
        return self

    def granted(self, present: int | None) -> int | None:
        """Return the capacity that a store of the `present` one gets, or None for the default."""
        if self.size and present and self.allows_shrinking is False:
            return max(self.size, present)
        return self.size or present

    def conflict(self, folder: Folder, present: int | None) -> str | None:
        """Return what to log if this wish is for less than the `present` capacity."""
        if not (self.size and present and self.size < present):
            return None
        variable, where = folder.size_variable, folder.label
        sizes = f"from {units.size(present)} to {units.size(self.size)}"
        if self.allows_shrinking is False:
            return f"{variable} is ignored, as {where} may not shrink {sizes}: unset it, or set KVC_ALLOW_SHRINK=on"
        return (
            f"{variable} shrinks {where} {sizes} for every process: "
            "unless that is meant, give all the same size, or forbid it with KVC_ALLOW_SHRINK=off"
        )


def recorded(folder: Folder) -> int | None:
    """Return the capacity that `record` wrote, if its file is sound."""
    with (
        suppress(OSError, ValueError),
        folder.entered() as inside,
        open(inside / "capacity", "rb", opener=open_private) as file,
    ):
        capacity, again = map(int, file.read(64).split())
        return capacity if 0 < capacity == again < 1 << 60 else None
    return None


def record(folder: Folder, capacity: int, wish: Wish) -> None:
    """Write the capacity and the rule of `wish` beside the store, where they outlast a store that is replaced."""
    with suppress(OSError), folder.entered() as inside:
        if wish.allows_shrinking:
            (inside / "no-shrinking").unlink(missing_ok=True)
        elif wish.allows_shrinking is not None:
            os.close(open_private(inside / "no-shrinking", os.O_CREAT | os.O_RDONLY))
        if capacity != recorded(folder):
            with open(inside / "capacity", "w", opener=open_private) as file:
                file.write(f"{capacity} {capacity}\n")
