"""Tells a store which packs were used, so that it evicts the tail of a chain before its head."""

import threading
from collections.abc import Callable, Sequence

from kvconnector.keyvalue.leases import Leases
from kvconnector.keyvalue.packed.chain import Chain, Section

_ROOT = b"/"  # stands for the parent of a chain's first pack
_MOST_REMEMBERED = 1 << 14


class Renewal:
    """Calls `renew(groups, seconds)` in the background with the names of the packs of recently used chains."""

    def __init__(self, renew: Callable[[Sequence[Sequence[str]], float], None], seconds: float) -> None:
        def renew_named(groups: Sequence[Sequence[bytes]], left: float) -> None:
            named = ([name.decode() for name in group if name != _ROOT] for group in groups)
            renew([group for group in named if group], left)

        self.leases = Leases(renew_named, seconds)
        self._lock = threading.Lock()
        self._split: dict[bytes, list[int]] = {}  # by a section's last key: where its packs begin, if it has several

    def record_use(self, chain: Chain, sections: Sequence[Section], parent: bytes | None) -> None:
        """Note the use of the packs found in `sections`, and of all before them. `parent` precedes the first key."""
        if not (used := {each.start: [pack.start for pack in each.packs] for each in sections if each.packs}):
            return
        starts, keys = [], chain.keys
        with self._lock:
            for section in chain.sections(range(min(len(keys), max(used) + chain.section_blocks))):
                if len(found := used.get(section.start, ())) > 1:
                    self._split.pop(last := keys[section.end - 1], None)
                    self._split[last] = list(found)
                starts += found or self._split.get(keys[section.end - 1]) or [section.start]
            while len(self._split) > _MOST_REMEMBERED:
                del self._split[next(iter(self._split))]
        names = [(chain.folder.name + key.hex()).encode() for key in (parent or b"", *(keys[at] for at in starts))]
        self.leases.record_use(names[1:], names[0] if parent and not chain.is_whole else _ROOT)
