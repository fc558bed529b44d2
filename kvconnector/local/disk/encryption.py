"""Turns blocks into the form in which an encrypted disk tier stores them, and back."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kvconnector.backend import Scope, checksum
from kvconnector.backend.encryption import OVERHEAD, Key, scope_under
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, scope_id
from kvconnector.local.entries import Entries
from kvconnector.local.staging import Staged
from kvconnector.memory.kernel import Int64s, Mask


def under(key: Key, blocks: Blocks) -> Blocks:
    """Describe `blocks` as they are stored under `key`."""
    scope = _scope_under(blocks.description, key.id)
    return replace(
        blocks,
        scope=scope_id(scope.digest),
        description=scope.description,
        size=blocks.size + OVERHEAD,
        keys=key.names(blocks.keys),
        parent_of=lambda place: (parent := blocks.parent_of(place)) and key.name(parent),
    )


@contextmanager
def sealed(key: Key, stored: Blocks, places: Int64s, crcs: Int64s, plain: Staged) -> Iterator[tuple[Staged, Int64s]]:
    """Lend a buffer with `places` of `plain` encrypted, and their checksums in that form. `stored` is from `under`."""
    with staging.staged(stored, places) as staged:
        outer = []
        for name, source, crc, target in zip(
            stored.keys_at(places), plain.views(places), crcs.tolist(), staged.views(places), strict=True
        ):
            key.seal(name, source, crc, target)
            outer.append(checksum(name, target))
        yield staged, np.array(outer, dtype=np.int64)


def decrypt(keys: Sequence[Key], blocks: Blocks, entries: Entries, read: Staged, plain: Staged) -> tuple[Entries, Mask]:
    """Decrypt `entries` from `read` into `plain`. Returns them with their plain checksums, and which were authentic."""
    opened, good, order = Entries(entries.table.copy()), np.zeros(len(entries), dtype=np.bool_), list(keys)
    places = entries.places
    for at, (stored_key, source, target) in enumerate(
        zip(blocks.keys_at(places), read.views(places), plain.views(places), strict=True)
    ):
        for key in order:
            if (crc := key.open(key.name(stored_key), source, target)) is not None:
                opened.crcs[at], good[at] = crc, True
                order.sort(key=lambda each: each is not key)
                break
    return opened, good


@functools.lru_cache(maxsize=256)
def _scope_under(description: str, key_id: str) -> Scope:
    try:
        return scope_under(Scope.from_description(description), key_id)
    except ValueError as error:
        raise OSError(f"a block cannot be encrypted: {error}") from None
