"""The requests that the campaign makes, and the right bytes for each, worked out without the product's keys."""

import functools
import hashlib
import random
from dataclasses import dataclass, replace

import google_crc32c
import numpy as np

import kvconnector as kvc
from tests.support import BLOCK

TIMEOUT = 1.0
LONGEST = 160  # blocks in a chain
_PLAIN = {"pieces": 4, "piece_bytes": 1000}
LAYOUTS = {
    "plain": _PLAIN,
    "wide": {"pieces": 3, "piece_bytes": 3000},
    "window": {"pieces": 2, "piece_bytes": 2048, "window": 24 * BLOCK},
    # These have the size of `plain`, so only their keys keep them apart.
    "int8": _PLAIN | {"dtype": "int8"},
    "shard": _PLAIN | {"shard": "1 of 2"},
}
_IMAGE = range(2 * BLOCK + 3, 4 * BLOCK + 3)  # its placeholder tokens
# A request differs from the usual one in at most one of these, so a key that ignores it soon gives a wrong hit.
_VARIATIONS = [
    *({"layout": name} for name in LAYOUTS if name != "plain"),
    {"weights": "tuned weights"},
    {"config": "another rope"},
    {"salt": "tenant"},
    {"adapter": "lora"},
    {"image": "cat"},
    {"first_token": 7},
]


@dataclass(frozen=True)
class Prompt:
    """Everything but the namespace that decides a chain's KV. Branches share the first half of their trunk."""

    trunk: int
    branch: int
    layout: str = "plain"
    weights: str = "weights"
    config: str = ""
    salt: str | None = None
    adapter: str | None = None
    image: str | None = None
    first_token: int = 0

    @property
    def model(self):
        return kvc.ModelIdentity(self.weights, self.config)

    @property
    def tokens(self):
        tokens = np.arange(LONGEST * BLOCK) + (self.trunk << 24)
        tokens[len(tokens) // 2 :] += self.branch << 16
        tokens[0] += self.first_token
        return tokens


@dataclass(frozen=True)
class Turn:
    """One load, and the calls around it. Each number of seconds is a call's timeout."""

    table: int  # seeds the block table
    start: int
    prefetch: bool
    withdraw: bool
    lookup: float | None
    load: float
    save: float | None  # made only if the load falls short
    blocking: bool


@dataclass(frozen=True)
class Request:
    """It is drawn whole before its first call, so what one call returns changes no later draw."""

    prompt: Prompt
    blocks: int
    hashed: bool  # the engine names the blocks by its own hashes
    turns: tuple[Turn, ...]

    @classmethod
    def draw(cls, seed, hurry, has_tenants=False):
        """One call in twenty gets at most `hurry` seconds, so that its deadline falls in the middle of the work."""
        pick = random.Random(seed)
        prompt = Prompt(min(int(pick.paretovariate(2.5)), 12), pick.randrange(2))
        prompt = replace(prompt, **pick.choice(_VARIATIONS)) if pick.random() < 0.4 else prompt
        prompt = replace(prompt, salt="tenant") if has_tenants and pick.random() < 0.4 else prompt
        blocks = max(pick.choices(range(1, LONGEST + 1), k=2))

        def seconds():
            return round(pick.uniform(hurry / 25, hurry), 5) if pick.random() < 0.05 else TIMEOUT

        turns = [
            Turn(
                table=pick.getrandbits(32),
                start=pick.randrange(blocks) if pick.random() < 0.1 else 0,
                prefetch=pick.random() < 0.1,
                withdraw=pick.random() < 0.7,
                lookup=seconds() if pick.random() < 0.15 else None,
                load=seconds(),
                save=seconds() if number == 0 else None,
                blocking=pick.random() < 0.5,
            )
            for number in range(pick.randint(1, 6))
        ]
        return cls(prompt, blocks, pick.random() < 0.1, tuple(turns))

    def prefix(self):
        prompt, tokens = self.prompt, self.prompt.tokens
        media = [kvc.Media(_IMAGE.start, len(_IMAGE), prompt.image)] if prompt.image else []
        options = {"salt": prompt.salt, "adapter": prompt.adapter, "media": media, "tenant": prompt.salt or ""}
        if self.hashed:
            return kvc.Prefix.from_hashes(_chained(b"", tokens), BLOCK, **options).head(self.blocks)
        return kvc.Prefix.from_tokens(tokens, BLOCK, **options).head(self.blocks)

    def right_bytes(self, namespace, colliding):
        """Return the KV of every block, in the shape of an `Engine`'s memory.

        With `colliding`, each block ends with its own CRC32C. All blocks of one size then pass each other's
        checksums, as any two may do by chance, so a race cannot hide behind the checksum.
        """
        prompt, layout = self.prompt, LAYOUTS[self.prompt.layout]
        inputs = prompt.tokens[: self.blocks * BLOCK]
        if prompt.image:
            inputs[_IMAGE.start : _IMAGE.stop] = -int.from_bytes(prompt.image.encode(), "little")
        context = repr((namespace, prompt.layout, prompt.weights, prompt.config, prompt.salt, prompt.adapter))
        seeds = np.frombuffer(b"".join(digest[:8] for digest in _chained(context.encode(), inputs)), np.uint64)
        content = (seeds[:, None] * _odd_numbers(layout["pieces"] * layout["piece_bytes"] // 8)).view(np.uint8)
        if colliding:
            content.view("<u4")[:, -1] = [google_crc32c.value(block[:-4].tobytes()) for block in content]
        return content.reshape(self.blocks, layout["pieces"], -1).swapaxes(0, 1)


def _chained(context, inputs):
    """Return a digest of `context` and of all the inputs up to the end of each block."""
    running, digests = hashlib.sha256(context), []
    for block in inputs.reshape(-1, BLOCK):
        running.update(block)
        digests.append(running.digest())
    return digests


@functools.cache
def _odd_numbers(count):
    return np.random.default_rng(0).integers(1 << 63, size=count, dtype=np.uint64) | 1
