"""Tests a backend before any request depends on it, by writing, reading back and removing a 1 MiB block."""

import secrets
from collections.abc import Callable

import numpy as np

from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.request import Verb
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.cache import PagedCache

_BYTES = 1 << 20
_BLOCK_SIZE = 16
_TRIES = 3  # a busy store may evict the block before it is read


def run(ask: Callable[[Verb, GroupJob], None], namespace: str, can_remove: bool) -> None:
    """Raise `OSError` unless the store returns what it was given. A store that reports being full also passes."""
    salt = secrets.token_hex(16) if can_remove else None
    prefix = Prefix.from_tokens(range(_BLOCK_SIZE), _BLOCK_SIZE, salt=salt)
    memory = np.zeros((2, _BYTES), dtype=np.uint8)
    memory[0] = np.resize(np.frombuffer(prefix.keys[0][:31], dtype=np.uint8), _BYTES)
    regions = [(memory.ctypes.data, _BYTES, _BYTES)]
    cache = PagedCache.from_addresses(regions, _BLOCK_SIZE, num_blocks=2, dtype="uint8", owner=memory)
    scope = Scope(namespace, ModelIdentity("warm-up"), None, cache.layout)

    def attempt(verb: Verb, block: int) -> str | None:
        job = GroupJob(scope, prefix, np.array([True]), cache, np.array([block], dtype=np.int64))
        ask(verb, job)
        return None if job.done()[0] else job.fault(0) or "miss"

    try:
        for _ in range(_TRIES):
            if (problem := attempt("save", 0)) == "full":
                return
            if not (problem := problem or attempt("load", 1)) and np.array_equal(memory[0], memory[1]):
                return
    finally:
        if can_remove:
            attempt("remove", 0)
    raise OSError(f"it did not give back the block that warm-up wrote ({problem or 'other bytes'})")
