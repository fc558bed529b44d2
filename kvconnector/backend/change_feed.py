"""Defines how a tier lets the core follow its contents. Only `local` does so, and this is not a public contract."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from kvconnector.keys.scope import Scope
from kvconnector.memory.kernel import Int64s

LEAD_BLOCKS = 64
"""A `Question` has the keys from the last multiple of this before its blocks, as a tier may find them by those."""


class Question(NamedTuple):
    """Asks which of the stored `keys`, from `start` on, a tier holds. `whole_chain` is as in `Request`."""

    scope: Scope
    keys: Sequence[bytes]
    start: int
    whole_chain: bool


class Answer(NamedTuple):
    """The places that are held, and the topics of which one will be among the changes once that is out of date."""

    places: Int64s
    topics: Collection[int]


class ChangeFeed(Protocol):
    """One reader's view of a tier. Both methods may block, and raise `OSError` while the tier is unusable."""

    tier: str

    def changes(self) -> Collection[int] | None:
        """Return the topics of what any process has added or removed since the last call, or None for all topics."""

    def answer(self, question: Question) -> Answer: ...
