"""Wraps a transformers model, so that `generate` loads the longest stored prefix and saves the new blocks."""

from __future__ import annotations

import functools
import json
import logging
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

import kvconnector as kvc
from kvconnector_transformers import attributes, caches, call, support
from kvconnector_transformers.pages import Pages
from kvconnector_transformers.probe import Probe
from kvconnector_transformers.weights.identity import Weights

logger = logging.getLogger("kvconnector")

_CHAINED = frozenset({"bfloat16", "cpu", "cuda", "double", "eval", "float", "half", "requires_grad_", "to", "train"})
_EXPECTED = dict.fromkeys(("max_offload_tokens", "max_load_tokens"), "a whole number from 0 up")
_EXPECTED["load_tiers"] = "a list of the names of tiers"
_DRAWS = random.SystemRandom()  # independent of the program's seed and random state


class CachedModel:
    """Wraps the decoder-only `model`, and can be used in its place.

    `block_size` is the tokens in a block, and `settings` are those of `kvconnector.connect`. Raises `ConfigError` for a
    model whose cache cannot be restored exactly.

    After each `generate`, `loaded` and `saved` hold a `Transfer` for each row of the batch. They are empty if the call
    could not use the store. Other attributes are the model's, and calling the wrapper calls the model.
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
        self._ran_uncached = False
        self._connect()
        self._wrapped = True

    @property
    def connector(self) -> kvc.Connector:
        """The connector in use, for its settings and metrics."""
        return self._connector

    def generate(
        self,
        input_ids: Any = None,
        generation_config: Any = None,
        *_later: Any,
        salt: str | None = None,
        max_offload_tokens: int | None = None,
        max_load_tokens: int | None = None,
        load_tiers: Iterable[str] | None = None,
        **arguments: Any,
    ) -> Any:
        """Take the arguments of `model.generate`, and return its result. Calls with different `salt` share no KV.

        A call whose KV depends on more than its tokens, such as one with images, runs without the store. The limits
        are those of `Prefix.limited`, for each row. A bad one is ignored with a warning.
        """
        limits = self._sound(
            max_offload_tokens=max_offload_tokens, max_load_tokens=max_load_tokens, load_tiers=load_tiers
        )

        def prefix_of(tokens: Any, prompt_length: int | None = None) -> kvc.Prefix:
            return kvc.Prefix.from_tokens(tokens, self._block_size, salt=salt, prompt_length=prompt_length).limited(
                **limits
            )

        input_ids = arguments.pop("inputs", None) if input_ids is None else input_ids
        arguments = call.by_name(self.model, generation_config, _later, arguments)
        with self._lock:
            self.loaded, self.saved = [], []
            try:
                asked = call.read(self.model, input_ids, arguments)
                self._admit(asked)
            except call.Uncacheable as reason:
                self._warn(f"a call to generate runs without kvconnector, because {reason}")
                self._ran_uncached = True
                return self.model.generate(input_ids, **arguments)
            cache, audited = self._restore(asked, prefix_of)
            arguments |= caches.arguments(self.model, input_ids, asked.mask, cache) | asked.overrides
            with self._weights.generating():
                output = self.model.generate(input_ids, **arguments)
            try:
                self._store(cache, getattr(output, "sequences", output), asked, prefix_of, audited)
            except call.Uncacheable as reason:
                self._warn(f"the KV of a call to generate is not saved, because {reason}")
                self.saved = [kvc.Transfer(0, 0, {}, None) for _ in self.loaded]
            return output

    def close(self) -> None:
        """Close the connector. This first writes the blocks that are waiting for the disk."""
        self._connector.close()

    def __enter__(self) -> CachedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._ran_uncached = True
        return self.model(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The model's class, so that `pipeline` and `isinstance` accept the wrapper."""
        return type(vars(self).get("model", self))

    def __getattr__(self, name: str) -> Any:
        if "_wrapped" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"'CachedModel' object has no attribute {name!r}")
        found = getattr(self.model, name)
        if name not in _CHAINED:
            return found

        @functools.wraps(found)
        def chained(*args: Any, **kwargs: Any) -> Any:
            # Otherwise `model = model.eval()` would drop the wrapper.
            return self if (result := found(*args, **kwargs)) is self.model else result

        return chained

    def __setattr__(self, name: str, value: Any) -> None:
        own = "_wrapped" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if own or not hasattr(self.model, name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _sound(self, **limits: Any) -> dict[str, Any]:
        """Return those of `limits` that are valid."""
        sound: dict[str, Any] = {}
        for name, value in limits.items():
            if value is not None:
                try:
                    given: dict[str, Any] = {name: list(value) if isinstance(value, Iterator) else value}
                    kvc.Prefix.from_tokens((), self._block_size).limited(**given)
                    sound |= given
                except ValueError:
                    self._warn(f"generate ignores a {name} that is not {_EXPECTED[name]}")
        return sound

    def _connect(self) -> None:
        support.check(self.model)
        restore = attributes.checkpoint(self.model)
        weights = Weights(self.model, self._settings)
        with weights.generating():
            probe = Probe(self.model)
        restore()
        probe.remember(weights.identity)
        kernel, _, dtype, *_ = properties = self._probed_properties()
        variant = ["transformers", kernel, probe.sample.kv[0].device.type, dtype, *["probed"] * probe.suspect]
        with torch.inference_mode(False):
            pages = Pages(probe.sample.kv, self._block_size, json.dumps(variant))
        self._connector = kvc.connect(weights.identity, pages.cache, **self._settings)
        self._weights, self._probe, self._pages, self._connected_properties = weights, probe, pages, properties

    def _probed_properties(self) -> list[Any]:
        """Return what the probe's results depend on. The model itself is included, since `model` can be assigned."""
        model = self.model
        kernel = str(model.config.get_text_config(decoder=True)._attn_implementation)
        adapters = {type(config) for config in (getattr(model, "peft_config", None) or {}).values()}
        config = model.config.to_json_string(use_diff=False)
        return [kernel, model.device.type, str(model.dtype), adapters, call.has_hooks(model), config, model]

    def _admit(self, asked: call.Call) -> None:
        """Reconnect if the model was replaced or changed. Raises `Uncacheable` if the call cannot use the store."""
        if self._probed_properties() != self._connected_properties:
            stale = self._connector
            self._connect()
            stale.close()
        with self._weights.generating():
            self._probe.admit(asked)
        self._probe.reset_state(self._identify, self._ran_uncached)
        self._ran_uncached = False

    def _identify(self) -> kvc.ModelIdentity:
        if self._weights.refresh():
            self._connector.switch_model(self._weights.identity)
        return self._weights.identity

    def _restore(self, asked: call.Call, prefix_of: Callable[..., kvc.Prefix]) -> tuple[Any, list[bool]]:
        """Load the leading columns that are stored or padding in every row.

        Returns a transformers cache with those columns, and for each row whether it is being audited.
        """
        size, sample, paddings = self._block_size, self._probe.sample, asked.padding
        rows = zip(asked.input_ids, paddings, strict=True)
        prefixes = [prefix_of(tokens[padding:]) for tokens, padding in rows]
        matched = [prefix.reusable(self._connector.lookup(prefix)) for prefix in prefixes]
        columns = min(padding + blocks * size for padding, blocks in zip(paddings, matched, strict=True))
        needed = [max(0, -((padding - columns) // size)) for padding in paddings]
        # All rows skip the same columns, so one random draw decides the audit for the whole batch.
        audit = any(needed) and _DRAWS.random() < self._connector.settings.audit
        if audit:
            self.loaded = [kvc.Transfer(0, 0, {}, None) for _ in paddings]
            return caches.empty(), [blocks > 0 for blocks in matched]
        width = columns + size if any(needed) else 0
        kv = [tensor.new_zeros(len(paddings), tensor.shape[1], width, tensor.shape[3]) for tensor in sample.kv]
        loads = []
        for row, (prefix, blocks, padding) in enumerate(zip(prefixes, needed, paddings, strict=True)):
            own = [tensor[row, :, padding:] for tensor in kv]
            loads.append(self._pages.load(self._connector, prefix.head(blocks), own))
            del own  # its views would keep every layer alive while the cache copies them
        columns = min(padding + load.tokens for padding, load in zip(paddings, loads, strict=True))
        self.loaded = [load.head(max(0, columns - pad) // size) for pad, load in zip(paddings, loads, strict=True)]
        cache = caches.fill(caches.empty(), sample.layers, kv, columns if columns > min(paddings) else 0)
        if asked.copies > 1:
            cache.batch_repeat_interleave(asked.copies)
        return cache, [False] * len(paddings)

    def _store(
        self, cache: Any, sequences: Any, asked: call.Call, prefix_of: Callable[..., kvc.Prefix], audited: list[bool]
    ) -> None:
        kv, length, width = caches.read(cache), cache.get_seq_length(), asked.input_ids.shape[1]
        batch, sample = len(asked.padding) * asked.copies, self._probe.sample
        expected = [((batch, tensor.shape[1], length, tensor.shape[3]), tensor.dtype) for tensor in sample.kv]
        if [(tensor.shape, tensor.dtype) for tensor in kv] != expected or caches.filled_layers(cache) != sample.layers:
            raise call.Uncacheable("its cache has other shapes or dtypes than the model's had at first")
        if not width <= length <= (asked.longest if asked.beams else sequences.shape[1]):
            raise call.Uncacheable("its cache does not have one column for each token")
        self._probe.admit_length(length, any(asked.padding))
        for row, (padding, loaded, audit) in enumerate(zip(asked.padding, self.loaded, audited, strict=True)):
            # Beams are reordered during the search, so only the prompt's KV is sure to match the tokens. The last token
            # has no KV yet.
            tokens = (asked.input_ids[row] if asked.beams else sequences[row * asked.copies])[padding:length].tolist()
            end = next((place for place, token in enumerate(tokens) if token in self._probe.unsafe), None)
            prefix = prefix_of(tokens[:end], width - padding)
            own = [tensor[row * asked.copies, :, padding:] for tensor in kv]
            self.saved.append(self._pages.save(self._connector, prefix, own, loaded.blocks, audit))
