"""Adoption: which full digest may read the blocks that are stored under a sampled digest.

Several checkpoints can share one sampled digest, and a block does not say which of them computed it. The first full
digest that a tier sees takes those blocks, and the tier keeps a claim, so that every other full digest misses them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvconnector.cache import PagedCache
from kvconnector.calls import Plan, Step
from kvconnector.identity import ModelIdentity
from kvconnector.paired import Pair
from kvconnector.part import Part
from kvconnector.prefix import Prefix
from kvconnector.request import Verb
from kvconnector.scope import Scope
from kvconnector.tier import Tier
from kvconnector.transfer.gate import Gate

# Reading a claim again keeps it from being evicted, and notices when the last of the older blocks has been.
_TRUSTED_SECONDS = 60.0
_MOST_REMEMBERED = 4096
_CLAIMS = ModelIdentity("adoption", name="adopted digests")
_CLAIM_BYTES = 64
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Sampled:
    """Where a call's blocks would be under the sampled digests of `pairs`: in `scopes`, one for each part."""

    pairs: tuple[Pair, ...]
    scopes: tuple[Scope, ...]

    def view(self, number: int, part: Part) -> Part:
        """Return the call's part `number` under these keys. What is recorded in either shows in both."""
        view = Part(self.scopes[number], part.prefix._sampled or part.prefix, part.wanted, part.cache, part.table)
        view.ready, view.start, view.tiers, view.failures = part.ready, part.start, part.tiers, part.failures
        return view


class Adoptions:
    """Remembers each tier's answers for one connector."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Tier, tuple[Pair, ...], bytes], tuple[float, bool]] = {}

    def allows(self, tier: Tier, sampled: Sampled, has_fallback: bool) -> Plan[bool]:
        """Say whether this tier's blocks under `sampled` may be read. A tier that gives no answer does not allow it."""
        key = tier, sampled.pairs, sampled.scopes[0].digest

        def ask(gate: Gate) -> None:
            answer = tier.adopts(sampled.scopes, sampled.pairs, gate)
            if answer is None:
                answer = _claim_all(tier, sampled.scopes[0].namespace, sampled.pairs, gate)
            if answer is not None:
                if len(self._answers) >= _MOST_REMEMBERED:
                    self._answers.clear()
                self._answers[key] = time.monotonic() + _TRUSTED_SECONDS, answer

        if self._answers.get(key, (0.0, False))[0] <= time.monotonic() and tier.is_up():
            yield Step(tier, "lookup", (), has_fallback, errand=ask)
        return self._answers.get(key, (0.0, False))[1]


def _claim_all(tier: Tier, namespace: str, pairs: Sequence[Pair], gate: Gate) -> bool | None:
    for pair in pairs:
        if not (answer := _claim(tier, namespace, pair, gate)):
            return answer
    return True


def _claim(tier: Tier, namespace: str, pair: Pair, gate: Gate) -> bool | None:
    """Keep the claim as a block whose key comes from the sampled digest, and whose bytes are the full digest."""
    memory = np.frombuffer(bytearray(2 * pair.full, "ascii"), dtype=np.uint8).reshape(2, _CLAIM_BYTES)
    regions = [(memory.ctypes.data, _CLAIM_BYTES, _CLAIM_BYTES)]
    cache = PagedCache.from_addresses(regions, _BLOCK_SIZE, num_blocks=2, dtype="uint8", owner=memory)
    scope = Scope(namespace, _CLAIMS, None, cache.layout)
    prefix = Prefix.from_tokens(range(_BLOCK_SIZE), _BLOCK_SIZE, salt=pair.sampled)

    def attempt(verb: Verb, block: int) -> Part:
        part = Part(scope, prefix, np.array([True]), cache, np.array([block], dtype=np.int64))
        tier.call(verb, [part], gate, own=True)
        return part

    read = attempt("load", 1)
    if read.lacking()[0] and gate.remaining:
        attempt("save", 0)
        read = attempt("load", 1)  # another process may have been quicker
    return bool(np.array_equal(memory[0], memory[1])) if read.done()[0] else None
