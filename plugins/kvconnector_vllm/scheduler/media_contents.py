"""Digests media items by what the model's encoder reads, since vLLM's own hash also covers the model's path."""

from __future__ import annotations

import hashlib
import json
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import kvconnector as kvc

_REMEMBERED = 4096


class _Known(NamedTuple):
    data: weakref.ref[Any]
    digest: str | None


class MediaContents:
    """Digests the processed data of one engine's `MultiModalFeatureSpec`s. Threads may share it."""

    def __init__(self, config: Any) -> None:
        media = config.model_config.multimodal_config
        # In these two cases an item's data may be only an address in shared memory, or only the item's size.
        self._has_data = config.ec_transfer_config is None and not (media and media.mm_processor_cache_type == "shm")
        self._known: dict[str, _Known] = {}  # by vLLM's identifier
        self._lock = threading.Lock()

    def is_slow(self, feature: Any) -> bool:
        """Return whether `digest` has to read the item. vLLM's processor cache gives a repeated item the same data."""
        known = self._known.get(feature.identifier)
        return self._has_data and feature.data is not None and (known is None or known.data() is not feature.data)

    def digest(self, feature: Any) -> str | None:
        """Return the digest of the item's content, or None if that is not known."""
        if (data := feature.data) is not None and self.is_slow(feature):
            digest = _digest(data, feature.mm_position.get_num_embeds())
            with self._lock:
                # If a client gives two contents one identifier, vLLM's encoder cache may answer with either.
                if (known := self._known.pop(feature.identifier, None)) and known.digest != digest:
                    digest = None
                self._known[feature.identifier] = _Known(weakref.ref(data), digest)
                if len(self._known) > _REMEMBERED:
                    del self._known[next(iter(self._known))]
        with self._lock:
            known = self._known.get(feature.identifier)
        return known.digest if known else None


def _digest(data: Any, embeddings: int) -> str | None:
    fields = {name: field.data for name, field in data.items()}
    leaves = list(_leaves(list(fields.values())))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.device.type == "cpu"]
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
    # Fewer values than embeddings cannot be the content, but only a description of it.
    if len(tensors) + len(numbers) < len(leaves) or not any(tensor.numel() >= embeddings for tensor in tensors):
        return None
    text = json.dumps(fields, sort_keys=True, default=lambda each: kvc.Media.from_data(each, offset=0, length=1).digest)
    return hashlib.sha256(text.encode()).hexdigest()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from (leaf for each in value for leaf in _leaves(each))
    else:
        yield value
