"""Keeps what vLLM's `BlockStored` says of a request's blocks, for as long as they may have to be announced."""

from typing import Any

import numpy as np
from vllm.v1.core import kv_cache_utils


class BlockContents:
    """The tokens and other hash inputs of the blocks `first` to `end` of `request`, each of `size` tokens.

    `pool` is vLLM's `BlockPool`. This keeps no reference to the request, which may hold images and embeddings.
    """

    __slots__ = ("_adapter", "_extra_keys", "_lookahead", "_size", "_tokens")

    def __init__(self, request: Any, size: int, pool: Any, first: int, end: int) -> None:
        self._size, self._lookahead = size, getattr(pool, "num_hash_lookahead_tokens", 0)  # from vLLM 0.33 on
        self._tokens = np.array(request.all_token_ids[first * size : end * size + self._lookahead], dtype=np.int32)
        lora = request.lora_request
        self._adapter = {"lora_id": lora and lora.adapter_id, "lora_name": lora and lora.name}
        # Without media, only a chain's first block differs from the others, by its salt.
        varies = request.mm_features or request.prompt_embeds is not None
        tagged, item = [], 0
        for start in range(first * size, (end if varies else min(end, first + 2)) * size, size):
            if self._lookahead:
                keys, item = pool._generate_event_extra_keys(request, start, start + size, item)
            else:
                keys, item = kv_cache_utils.generate_block_hash_extra_keys(request, start, start + size, item)
            tagged.append(keys)
        self._extra_keys = kv_cache_utils.to_event_extra_keys(tagged)

    def event_fields(self, first: int, count: int) -> dict[str, Any]:
        """Return the fields of a `BlockStored` for `count` of these blocks, after the `first`."""
        size, extra_keys = self._size, self._extra_keys[first : first + count]
        fields = self._adapter | {
            "token_ids": self._tokens[first * size : (first + count) * size].tolist(),
            "block_size": size,
            "extra_keys": extra_keys + self._extra_keys[-1:] * (count - len(extra_keys)),
        }
        if self._lookahead:
            ends = range((first + 1) * size, (first + count + 1) * size, size)
            fields["lookahead_token_ids"] = [self._tokens[end : end + self._lookahead].tolist() for end in ends]
        return fields
