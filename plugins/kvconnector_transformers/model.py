"""CachedModel: a transformers model whose `generate` loads the longest stored prefix and saves what is new."""

from __future__ import annotations

import json
import logging
import threading
from typing import Any

import torch

import kvconnector as kvc
from kvconnector_transformers import call, support
from kvconnector_transformers.pages import Pages

logger = logging.getLogger("kvconnector")


class CachedModel:
    """Wraps a decoder-only model. `settings` are those of `kvconnector.connect`.

    Raises `ConfigError` for a model whose cache cannot be restored exactly. After each `generate`, `loaded` and
    `saved` hold a `Transfer` for each row of the batch, and are empty if the call could not use the store.
    """

    def __init__(self, model: Any, block_size: int = 16, **settings: Any) -> None:
        if not isinstance(block_size, int) or block_size < 1:
            raise ValueError(f"block_size must be a positive integer, not {block_size!r}")
        self.model = model
        self.loaded: list[kvc.Transfer] = []
        self.saved: list[kvc.Transfer] = []
        self._block_size, self._settings = block_size, settings
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._sparse_edits = False
        self._connect()

    @property
    def connector(self) -> kvc.Connector:
        """The connector in use, for its settings and metrics."""
        return self._connector

    def generate(
        self, input_ids: Any = None, generation_config: Any = None, *, salt: str | None = None, **arguments: Any
    ) -> Any:
        """Return what `model.generate` does. Requests with different `salt` share no KV.

        A call whose KV depends on more than its tokens, such as one with images, runs without the store.
        """
        input_ids = arguments.pop("inputs", None) if input_ids is None else input_ids
        arguments["generation_config"] = generation_config
        with self._lock:
            self.loaded, self.saved = [], []
            try:
                asked = call.read(self.model, input_ids, arguments)
            except call.Uncacheable as reason:
                if str(reason) not in self._warned:
                    self._warned.add(str(reason))
                    logger.warning("a call to generate runs without kvconnector, because %s", reason)
                return self.model.generate(input_ids, **arguments)
            self._follow_model()
            cache = self._restore(input_ids, asked, salt)
            extra = {"attention_mask": asked.mask, support.cache_argument(self.model): cache}
            output = self.model.generate(input_ids, **arguments | extra)
            sequences = output if isinstance(output, torch.Tensor) else output.sequences
            self._store(cache, input_ids, sequences, asked, salt)
            return output

    def close(self) -> None:
        """Close the connector, which writes out what waits for the disk."""
        self._connector.close()

    def __enter__(self) -> CachedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        samples, form = support.probe(self.model), self._form()
        with torch.inference_mode(False):
            pages = Pages(samples, self._block_size, json.dumps(["transformers", *form[:3]]))
        self._weights = self._identify("sampled")
        self._connector = kvc.connect(self._identify(), pages.cache, **self._settings)
        self._samples, self._pages, self._connected_form, self._versions = samples, pages, form, self._edits()

    def _form(self) -> list[Any]:
        """Return what changes the KV besides the weights, with the configuration last."""
        model = self.model
        kernel = str(model.config.get_text_config(decoder=True)._attn_implementation)
        adapted = bool(getattr(model, "peft_config", None))
        return [kernel, model.device.type, str(model.dtype), adapted, model.config.to_json_string(use_diff=False)]

    def _edits(self) -> list[tuple[int, int]]:
        return [
            (weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in self.model.parameters()
        ]

    def _identify(self, fingerprint: str | None = None) -> kvc.ModelIdentity:
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        fingerprint = fingerprint or ("full" if self._sparse_edits else None)
        settings = self._settings | ({"fingerprint": fingerprint} if fingerprint else {})
        name = str(self.model.config.name_or_path)
        return kvc.ModelIdentity.from_tensors(weights, config=config, name=name, **settings)

    def _follow_model(self) -> None:
        """Notice a model that was trained, cast, moved or reconfigured since the last call."""
        if self._form() != self._connected_form:
            stale = self._connector
            self._connect()
            stale.close()
        elif (weights := self._identify("sampled")) != self._weights or self._edits() != self._versions:
            # An edit that the samples did not catch, such as to a few embeddings, takes every byte to tell apart.
            self._sparse_edits |= weights == self._weights
            self._connector.switch_model(self._identify())
            self._weights, self._versions = weights, self._edits()

    def _restore(self, input_ids: torch.Tensor, asked: call.Call, salt: str | None) -> Any:
        """Return a cache of the columns that every row has stored, or as padding."""
        size, rows = self._block_size, list(zip(input_ids, asked.padding, strict=True))
        prefixes = [kvc.Prefix.from_tokens(tokens[padding:], size, salt=salt) for tokens, padding in rows]
        matched = [prefix.reusable(self._connector.lookup(prefix)) for prefix in prefixes]
        width = max(padding + blocks * size for padding, blocks in zip(asked.padding, matched, strict=True))
        kv = [sample.new_zeros(len(rows), sample.shape[1], width, sample.shape[3]) for sample in self._samples]
        for row, (prefix, blocks, padding) in enumerate(zip(prefixes, matched, asked.padding, strict=True)):
            own = [tensor[row, :, padding:] for tensor in kv]
            self.loaded.append(self._pages.load(self._connector, prefix.head(blocks), own))
        columns = min(padding + loaded.tokens for padding, loaded in zip(asked.padding, self.loaded, strict=True))
        cache = support.new_cache()
        for layer in range(len(kv) // 2 if columns else 0):
            keys, values = kv.pop(0), kv.pop(0)  # the cache copies them, so they are let go one by one
            cache.update(keys[:, :, :columns], values[:, :, :columns], layer)
        if columns and asked.copies > 1:
            cache.batch_repeat_interleave(asked.copies)
        return cache

    def _store(
        self, cache: Any, input_ids: torch.Tensor, sequences: torch.Tensor, asked: call.Call, salt: str | None
    ) -> None:
        kv = support.kv_tensors(cache)
        for row, (padding, loaded) in enumerate(zip(asked.padding, self.loaded, strict=True)):
            # Beams are reordered as they go, so only their prompt is sure to match. The last token has no KV yet.
            tokens = input_ids[row] if asked.beams else sequences[row * asked.copies]
            tokens = tokens[padding : cache.get_seq_length()]
            prompt_length = input_ids.shape[1] - padding
            prefix = kvc.Prefix.from_tokens(tokens, self._block_size, salt=salt, prompt_length=prompt_length)
            own = [tensor[row * asked.copies, :, padding:] for tensor in kv]
            self.saved.append(self._pages.save(self._connector, prefix, own, loaded.blocks))
