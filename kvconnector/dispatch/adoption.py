"""Decides which full digest may read the blocks that are stored under a sampled digest.

Several checkpoints can share one sampled digest, and a block does not say which of them computed it. The first full
digest that a backend sees adopts those blocks. The backend stores a claim, so that every other full digest misses them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvconnector.backend import own_blocks
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.own_blocks import BLOCK_SIZE, CLAIM_BYTES
from kvconnector.backend.request import Verb
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.keys import encoding
from kvconnector.keys.digest_pairs import Pair
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import Gate

# How long an answer is cached. Asking again keeps the claim from eviction, and notices when no older block is left.
_TRUSTED_SECONDS = 60.0
_MOST_REMEMBERED = 4096
CLAIMS_MODEL = ModelIdentity("adoption", name="adopted digests")


@dataclass(frozen=True)
class Sampled:
    """The scopes, one for each job, that a call's blocks would have under the sampled digests of `pairs`."""

    pairs: tuple[Pair, ...]
    scopes: tuple[Scope, ...]

    def of_job(self, number: int) -> "Sampled":
        """Return the same for a call that has only the job `number`."""
        return replace(self, scopes=self.scopes[number : number + 1])

    def view(self, number: int, job: GroupJob) -> GroupJob:
        """Return the call's job `number` with the sampled digests' keys. The two jobs share their results."""
        return replace(job, scope=self.scopes[number], prefix=job.prefix._sampled or job.prefix)


class Adoptions:
    """Asks each backend whether its blocks may be adopted, and caches the answers for one connector."""

    def __init__(self) -> None:
        self._answers: dict[tuple[GuardedBackend, tuple[Pair, ...], bytes], tuple[float, bool]] = {}

    def allows(self, tier: GuardedBackend, sampled: Sampled, has_fallback: bool) -> Operation[bool]:
        """Say whether the blocks in `tier` under `sampled` may be read. Without an answer from it, they may not."""
        if len({pair.sampled for pair in sampled.pairs}) < len(set(sampled.pairs)):
            return False  # a model and its draft, say, have the same samples, and only one could own the claim
        key = tier, sampled.pairs, sampled.scopes[0].digest

        def ask(gate: Gate) -> None:
            namespace = sampled.scopes[0].namespace
            claims = {_claim_name(namespace, pair): pair.full for pair in sampled.pairs}
            answer = tier.unguarded().record_claims(claims, sampled.scopes, gate.remaining)
            if answer is None:
                answer = _claim_all(tier, namespace, sampled.pairs, gate)
            if answer is not None:
                if len(self._answers) >= _MOST_REMEMBERED:
                    self._answers.clear()
                self._answers[key] = time.monotonic() + _TRUSTED_SECONDS, answer

        if self._answers.get(key, (0.0, False))[0] <= time.monotonic() and tier.is_up():
            yield Step(tier, "lookup", (), has_fallback, extra_work=ask)
        return self._answers.get(key, (0.0, False))[1]


def _claim_name(namespace: str, pair: Pair) -> str:
    return encoding.digest("adoption", namespace=namespace, sampled=pair.sampled).hex()


def _claim_all(tier: GuardedBackend, namespace: str, pairs: Sequence[Pair], gate: Gate) -> bool | None:
    for pair in pairs:
        if not (answer := _claim(tier, namespace, pair, gate)):
            return answer
    return True


def _claim(tier: GuardedBackend, namespace: str, pair: Pair, gate: Gate) -> bool | None:
    """Keep the claim as a block whose key comes from the sampled digest, and whose bytes are the full digest."""
    memory = np.frombuffer(bytearray(2 * pair.full, "ascii"), dtype=np.uint8).reshape(2, CLAIM_BYTES)
    prefix = Prefix.from_tokens(range(BLOCK_SIZE), BLOCK_SIZE, salt=pair.sampled)

    def attempt(verb: Verb, block: int) -> GroupJob:
        job = own_blocks.job(namespace, CLAIMS_MODEL, prefix, memory[block : block + 1])
        tier.call(verb, [job], gate, own=True)
        return job

    read = attempt("load", 1)
    if read.lacking() and gate.remaining:
        attempt("save", 0)
        read = attempt("load", 1)  # another process may have been quicker
    return bool(np.array_equal(memory[0], memory[1])) if read.done() else None
