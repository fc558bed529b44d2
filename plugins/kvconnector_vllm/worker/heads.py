"""Cuts a worker's KV by head into shards that are the same at every tensor-parallel size."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import kvconnector as kvc

# These keep all of a head's bytes at that head's index of the tensor. Others may read a page in an order of their own.
_KERNELS = (
    "CPUAttentionBackendImpl",
    "FlashAttentionDiffKVImpl",
    "FlashAttentionImpl",
    "FlashInferImpl",
    "FlexAttentionImpl",
    "TritonAttentionImpl",
)
_LATENT = 0  # stands for the number of heads of a layer that every rank holds whole


class HeadShard(NamedTuple):
    """Some layers' `heads` on this rank. `specs` describes each of those layers as if it had only these heads."""

    name: str
    specs: dict[str, Any]
    heads: slice
    is_replica: bool


class HeadShards:
    """Finds the shards that tensor-parallel `rank` holds if the KV is stored as by `shared_size` ranks.

    `models` are the worker's model and draft model. Raises `ConfigError`, here and in `cut`, with the reason why that
    cannot be done.
    """

    def __init__(self, config: Any, models: Sequence[Any], rank: int, shared_size: int) -> None:
        self._config, self._rank, self._shared_size = config, rank, shared_size
        self._size: int = config.parallel_config.tensor_parallel_size
        self._totals = dict(layer for model in models for layer in _declared_heads(model))
        if shared_size % self._size:
            raise kvc.ConfigError(
                f"KVC_SHARED_TP_SIZE={shared_size} is not a multiple of this engine's tensor-parallel size, "
                f"{self._size}: give every engine the least common multiple of their sizes"
            )
        if config.parallel_config.decode_context_parallel_size > 1:
            _refuse("decode context parallelism, which gives each rank other tokens")

    def cut(self, specs: Mapping[str, Any], tensors: Mapping[str, Any]) -> Iterator[HeadShard]:
        """Yield the shards of one cache group, whose layers have `specs`. Layers with other head counts go apart."""
        alike: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for name, spec in specs.items():
            alike[self._total(name, spec, tensors[name])][name] = spec
        for total, layers in alike.items():
            if total == _LATENT:  # named as without the setting, where it is already the same at every size
                yield HeadShard("heads 1/1", layers, slice(None), self._rank > 0)
                continue
            shards = math.gcd(total, self._shared_size)
            width, first = total // shards, self._rank * shards // self._size
            narrowed = {name: dataclasses.replace(spec, num_kv_heads=width) for name, spec in layers.items()}
            is_replica = bool(self._rank % max(1, self._size // total))
            for at in range(max(1, shards // self._size)):
                # The name keeps these from an engine with that many ranks that has not agreed to share.
                name = f"shared heads {first + at + 1}/{shards}"
                yield HeadShard(name, narrowed, slice(at * width, (at + 1) * width), is_replica)

    def _total(self, name: str, spec: Any, tensor: Any) -> int:
        """Return how many KV heads the layer has over all ranks, after checking that they can be cut apart."""
        if not isinstance(spec, AttentionSpec):
            _refuse(f"the recurrent state of {name!r}, which is not laid out by head")
        if spec.max_tp_shards == 1:
            return _LATENT
        if not spec.head_size_v:
            _refuse(f"the latent cache of {name!r}, which vLLM does not declare to be the same on every rank")
        if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
            _refuse(f"the {spec.kv_quant_mode.name} cache of {name!r}, which keeps scales among its values")
        if spec.num_head_slots or spec.state_content_bytes or tensor.ndim != 4 or tensor.shape[1] != spec.num_kv_heads:
            _refuse(f"the cache of {name!r}, whose attention backend packs several heads together")
        layer = self._config.compilation_config.static_forward_context.get(name)
        if layer is not None and (backend := layer.get_attn_backend()).get_impl_cls().__name__ not in _KERNELS:
            _refuse(f"the attention backend {backend.__name__}, which is not known to keep each head's bytes apart")
        total: int = self._totals.get(name) or self._config.model_config.get_total_num_kv_heads()
        if spec.num_kv_heads != max(1, total // self._size) or max(total, self._size) % min(total, self._size):
            _refuse(f"{name!r}, whose {spec.num_kv_heads} KV heads on a rank are not an even share of {total}")
        # One head on a rank fits any smaller total, and a layer need not have as many as the configuration says.
        if total < self._size and name not in self._totals:
            _refuse(f"{name!r}, which does not say which ranks hold the same KV head")
        return total


def _declared_heads(model: Any) -> Iterator[tuple[str, int]]:
    """Yield each attention layer's name with its number of KV heads, which the module around the layer has."""
    for module in model.modules():
        if isinstance(total := getattr(module, "total_num_kv_heads", None), int):
            yield from ((child.layer_name, total) for child in module.children() if hasattr(child, "layer_name"))


def _refuse(what: str) -> NoReturn:
    raise kvc.ConfigError(
        f"kvconnector cannot share KV across tensor-parallel sizes with {what}: unset KVC_SHARED_TP_SIZE"
    )
