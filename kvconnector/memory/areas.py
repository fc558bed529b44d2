"""Lists the mapped files in which backends keep blocks, so that a GPU can register them and copy without staging."""

import weakref
from collections.abc import Callable

_areas: list["weakref.ref[Area]"] = []


class Area:
    """`size` bytes of a shared mapping at `base`. It must stay mapped for as long as this object lives.

    `file_size` returns how much of it is backed by the file now. Both `base` and `size` are whole pages.
    """

    def __init__(self, base: int, size: int, file_size: Callable[[], int]) -> None:
        self.base, self.size, self.file_size = base, size, file_size
        self.is_retired = False
        _areas.append(weakref.ref(self, _areas.remove))

    def retire(self) -> None:
        """Say that no copy will use the area again. This takes no lock, so a finalizer may call it."""
        self.is_retired = True


def holding(address: int) -> Area | None:
    for reference in _areas.copy():
        if (area := reference()) and 0 <= address - area.base < area.size:
            return area
    return None
