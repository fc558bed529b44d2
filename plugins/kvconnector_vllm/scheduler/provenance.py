"""Checks that a hit in vLLM's own prefix cache was computed from the same content as the request has.

vLLM's block hashes leave out some of what KV depends on, such as which positions of a prompt are embeddings. Its cache
can then serve one request with another's KV. That KV, and all that is computed after it, must not be saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.scheduler.key_inputs import KeyInputs
from kvconnector_vllm.scheduler.request_state import RequestState


class Provenance:
    """Records the key inputs of the request that put each block hash into vLLM's cache, called the hash's author.

    Requests with only tokens and a salt are not recorded, since vLLM's hash covers those.
    """

    def __init__(self, blocks: Any, groups: Groups, find: Callable[[str], RequestState | None]) -> None:
        self._pool, self._groups = blocks.block_pool, [group.number for group in groups.members]
        self._authors: dict[bytes, KeyInputs | None] = {}  # None: the KV matches no key
        self._prune_at = self._pool.num_gpu_blocks
        cache_blocks, size = blocks.coordinator.cache_blocks, self._pool.hash_block_size

        # vLLM calls this for every request in every step, and most calls complete no block.
        def note_and_cache(request: Any, tokens: int, *more: Any, **named: Any) -> Any:
            if (tracked := find(request.request_id)) and (tokens // size > tracked.noted or tracked.is_sound is None):
                self._note(tracked, tokens)
            return cache_blocks(request, tokens, *more, **named)

        blocks.coordinator.cache_blocks = note_and_cache

    def is_sound(self, tracked: RequestState) -> bool:
        """Return whether the request's hit in vLLM's own cache holds the right KV.

        The answer is kept until vLLM next asks how many of the request's tokens can be loaded.
        """
        if tracked.is_sound is None:
            size = self._pool.hash_block_size
            tracked.noted = tracked.local // size
            hashes = tracked.request.block_hashes[: tracked.noted] if self._authors else ()
            authors = ((self._authors[h], end * size) for end, h in enumerate(hashes, 1) if h in self._authors)
            furthest = {id(author): (author, tokens) for author, tokens in authors}
            inputs = tracked.inputs if tracked.has_inputs() else None
            tracked.is_sound = all(_agree(author, inputs, tokens) for author, tokens in furthest.values())
        return tracked.is_sound

    def distrust(self, tracked: RequestState) -> None:
        """Mark every block that the request has put into vLLM's cache, or will put there, as KV of unknown origin."""
        tracked.is_sound = tracked.may_save = False
        first = tracked.local // self._pool.hash_block_size
        self._authors.update(dict.fromkeys(tracked.request.block_hashes[first : tracked.noted]))

    def clear(self) -> None:
        self._authors.clear()

    def _note(self, tracked: RequestState, tokens: int) -> None:
        """Record the request as the author of the blocks that vLLM is about to cache, up to `tokens`."""
        inputs = tracked.inputs if self.is_sound(tracked) and tracked.has_inputs() else None
        size = self._pool.hash_block_size
        first, hashes = tracked.noted, tracked.request.block_hashes
        tracked.noted = max(first, min(tokens // size, len(hashes)))
        is_plain = inputs is not None and inputs.is_plain
        if is_plain and not self._authors:
            return
        if len(self._authors) > self._prune_at:
            self._authors = {known: author for known, author in self._authors.items() if self._is_cached(known)}
            self._prune_at = 2 * len(self._authors) + self._pool.num_gpu_blocks
        for end, block_hash in enumerate(hashes[first : tracked.noted], first + 1):
            if block_hash in self._authors and self._is_cached(block_hash):
                # vLLM keeps both blocks, and may serve either.
                if not _agree(self._authors[block_hash], inputs, end * size):
                    self._authors[block_hash] = None
            elif is_plain:
                self._authors.pop(block_hash, None)
            else:
                self._authors[block_hash] = inputs

    def _is_cached(self, block_hash: bytes) -> bool:
        return any(self._pool.get_cached_block(block_hash, [group]) for group in self._groups)


def _agree(author: KeyInputs | None, inputs: KeyInputs | None, tokens: int) -> bool:
    return author is not None and inputs is not None and author.agrees_with(inputs, tokens)
