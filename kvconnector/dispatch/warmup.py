"""Tests a backend before any request depends on it, by writing, reading back and removing a 1 MiB block."""

import secrets
import time
from collections.abc import Callable

import numpy as np

from kvconnector.backend import own_blocks
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.own_blocks import BLOCK_SIZE
from kvconnector.backend.request import Verb
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix

_BYTES = 1 << 20
_TRIES = 3  # a busy store may evict the block before it is read


def run(ask: Callable[[Verb, GroupJob], None], namespace: str, can_remove: bool) -> dict[Verb, float]:
    """Return each call's seconds. Raises `OSError` unless the store returns what it was given, or is full."""
    salt = secrets.token_hex(16) if can_remove else None
    prefix = Prefix.from_tokens(range(BLOCK_SIZE), BLOCK_SIZE, salt=salt)
    memory = np.zeros((2, _BYTES), dtype=np.uint8)
    memory[0] = np.resize(np.frombuffer(prefix.keys[0][:31], dtype=np.uint8), _BYTES)
    seconds: dict[Verb, float] = {}

    def attempt(verb: Verb, block: int) -> str | None:
        job = own_blocks.job(namespace, ModelIdentity("warm-up"), prefix, memory[block : block + 1])
        began = time.perf_counter()
        ask(verb, job)
        seconds[verb] = time.perf_counter() - began
        return None if job.done() else job.fault(0) or "miss"

    try:
        for _ in range(_TRIES):
            if (problem := attempt("save", 0)) == "full":
                return seconds
            if not (problem := problem or attempt("load", 1)) and np.array_equal(memory[0], memory[1]):
                return seconds
    finally:
        if can_remove:
            attempt("remove", 0)
    raise OSError(f"it did not give back the block that warm-up wrote ({problem or 'other bytes'})")
