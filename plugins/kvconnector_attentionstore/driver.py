"""Defines the match, read and write calls that each driver implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvconnector.backend import Status
from kvconnector_attentionstore.chain import Chain
from kvconnector_attentionstore.staging import Buffer


@dataclass(frozen=True)
class Moved:
    """How many leading blocks were moved and, if that was not all of them, why the next one was not."""

    count: int
    obstacle: Status | OSError


class Driver(ABC):
    """Stores records. In each method, `run` holds places in `chain`, and record i of `buffer` belongs to `run[i]`."""

    @abstractmethod
    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        """Yield stored places as they are found: all of `run`'s in a window group, otherwise those before a gap."""

    @abstractmethod
    def read(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        """Fill the buffer's records in order, and stop at the first that cannot be read."""

    @abstractmethod
    def write(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        """Store the buffer's records in order, and stop at the first failure. An existing record may be kept."""

    def report(self, chain: Chain, end: int, on_device: bool) -> None:  # noqa: B027
        """Tell the routing index, if there is one, where the blocks before `end` now are."""

    def clear(self) -> bool:
        """As `Backend.clear`."""
        return False

    def drain(self, seconds: float) -> bool:
        """As `Backend.drain`."""
        return False

    @abstractmethod
    def close(self) -> None:
        """As `Backend.close`."""
