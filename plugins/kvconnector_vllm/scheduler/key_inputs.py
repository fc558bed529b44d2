"""Collects everything that a vLLM request's KV depends on, and makes the request's `Prefix` from it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.common.adapters import Adapter, AdapterFiles
from kvconnector_vllm.key_scheme import request_prefix
from kvconnector_vllm.scheduler.media_contents import MediaContents

# A content hash. vLLM puts the adapter's name before it if the adapter also applies to the media encoder.
_CONTENT_HASH = re.compile(r"(?:.*:)?([0-9a-f]{64,})", re.DOTALL)


@dataclass(frozen=True)
class KeyInputs:
    """What goes into a request's keys besides its tokens.

    `lookahead` is how many tokens ahead a draft model reads. `end`, if set, is the position of the first media item
    without a content hash. No block from there on has a key. `media` names each item by its content where that is
    known, and `hashed_media` always by vLLM's hash, which also covers the model's path.
    """

    block_size: int
    lookahead: int
    salt: str | None
    adapter: Adapter | None
    media: tuple[kvc.Media, ...]
    end: int | None
    hashed_media: tuple[kvc.Media, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the KV depends on nothing but the tokens and the salt."""
        return self.adapter is None and not self.media and self.end is None

    def with_hashed_media(self) -> KeyInputs:
        """Return the inputs under which version 0.1 stores the request, as does an engine that lacks the contents."""
        return replace(self, media=self.hashed_media)

    def agrees_with(self, other: KeyInputs, tokens: int) -> bool:
        """Return whether the first `tokens` tokens, given that they are equal, have the same KV with both inputs."""

        def facts(inputs: KeyInputs) -> object:
            media = [item for item in inputs.hashed_media if item.offset < known]
            return (
                inputs.salt,
                inputs.adapter and inputs.adapter.digest,
                media,
                inputs.end is None or inputs.end >= known,
            )

        known = tokens if other.end is None else min(tokens, other.end)  # `other` saves nothing beyond its end
        return facts(self) == facts(other)

    def covered(self, tokens: int) -> int:
        """Return how many of a request's first `tokens` tokens can be given keys."""
        return max(0, (tokens if self.end is None else min(tokens, self.end)) - self.lookahead)

    def prefix(self, token_ids: Sequence[int], prompt_length: int) -> kvc.Prefix:
        """Return the prefix of `token_ids`, of which the first `prompt_length` are the prompt."""
        return request_prefix(
            token_ids,
            self.block_size,
            lookahead=self.lookahead,
            salt=self.salt,
            adapter=self.adapter.digest if self.adapter else None,
            end=self.end,
            media=self.media,
            prompt_length=self.covered(prompt_length),
        )

    def extended(self, prefix: kvc.Prefix, token_ids: Sequence[int], known: int) -> kvc.Prefix:
        """Return the prefix of `token_ids`, given the `prefix` of their first `known`, which is over `lookahead`."""
        return prefix.extended(token_ids[known : self.end])


class KeyInputsReader:
    """Reads the `KeyInputs` of one engine's requests."""

    def __init__(self, config: Any, block_size: int, adapters: AdapterFiles) -> None:
        self._block_size, self._adapters, self._contents = block_size, adapters, MediaContents(config)
        self._lookahead: int = config.num_prefill_lookahead_tokens
        media = config.model_config.multimodal_config
        # With both the processor cache and prefix caching off, vLLM identifies a media item by a counter that starts
        # again in every process, and not by a hash.
        self._hashes_media = bool(
            media is None or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
        )

    def is_slow(self, request: Any) -> bool:
        """Return whether `make` would read files or hash tensors, and so should run on another thread."""
        has_new_media = self._hashes_media and any(map(self._contents.is_slow, request.mm_features))
        return has_new_media or request.lora_request is not None or request.prompt_embeds is not None

    def make(self, request: Any) -> KeyInputs | None:
        """Return the request's key inputs, or None if its KV depends on something that cannot be identified."""
        # A streaming session overwrites the KV of its last token, and a pooling model's extra inputs are not tokens.
        if request.resumable or (request.pooling_params is not None and request.pooling_params.extra_kwargs):
            return None
        adapter = None
        if request.lora_request is not None and (adapter := self._adapters.identify(request.lora_request)) is None:
            return None
        hashed, unidentified = self._embeddings(request), []
        items = hashed.copy()
        for feature in request.mm_features:
            place, named = feature.mm_position, _CONTENT_HASH.fullmatch(feature.identifier)
            if named and self._hashes_media:
                hashed.append(item := kvc.Media(place.offset, max(1, place.length), f"{feature.modality} {named[1]}"))
                content = self._contents.digest(feature)
                items.append(replace(item, digest=f"{feature.modality} content {content}") if content else item)
            else:
                unidentified.append(place.offset)
        media, hashed_media = _disjoint(items, self._lookahead), _disjoint(hashed, self._lookahead)
        end, salt = min(unidentified, default=None), request.cache_salt or None
        return KeyInputs(self._block_size, self._lookahead, salt, adapter, media, end, hashed_media)

    def _embeddings(self, request: Any) -> list[kvc.Media]:
        """Digest prompt embeddings a block at a time, so that prompts which begin alike share blocks."""
        items = []
        for offset in range(0, 0 if request.prompt_embeds is None else len(request.prompt_embeds), self._block_size):
            rows = request.prompt_embeds[offset : offset + self._block_size]
            is_token = (request.prompt_is_token_ids or [])[offset : offset + self._block_size]
            digest = kvc.Media.from_data(rows, offset=offset, length=len(rows)).digest
            items.append(kvc.Media(offset, len(rows), f"embeddings {digest} {bytes(is_token).hex()}"))
        return items


def _disjoint(items: Iterable[kvc.Media], lookahead: int) -> tuple[kvc.Media, ...]:
    """Return the items without overlaps, as `Prefix` needs them.

    Each item is extended back to where a draft model first reads it. Items that overlap, such as a video and its sound,
    are merged.
    """
    joined: list[kvc.Media] = []
    for item in sorted(items, key=lambda item: item.offset):
        begin, end = max(0, item.offset - lookahead), item.offset + item.length
        parts = [item.digest, str(item.offset), str(item.length)]
        if joined and begin < joined[-1].offset + joined[-1].length:
            earlier = joined.pop()
            begin, end = earlier.offset, max(end, earlier.offset + earlier.length)
            parts.append(earlier.digest)
        joined.append(kvc.Media(begin, end - begin, hashlib.sha256(json.dumps(parts).encode()).hexdigest()))
    return tuple(joined)
