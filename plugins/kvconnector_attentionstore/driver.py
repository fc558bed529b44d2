"""Driver: the match, read and write that the backend is built on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvconnector.backend import Status
from kvconnector_attentionstore.chain import Chain
from kvconnector_attentionstore.staging import Buffer


@dataclass(frozen=True)
class Moved:
    """How many leading blocks were moved and, if that was not all of them, what stopped the next."""

    count: int
    obstacle: Status | OSError


class Driver(ABC):
    """`run` holds places in the chain, and record i of `buffer` belongs to `run[i]`."""

    @abstractmethod
    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        """Yield stored places as they are found: all of `run`'s in a window group, otherwise those before a gap."""

    @abstractmethod
    def read(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        """Fill leading records."""

    @abstractmethod
    def write(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        """Store leading records. One that is stored already may be left as it is."""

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
