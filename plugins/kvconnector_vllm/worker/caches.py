"""Describes one worker's KV tensors to the core, as a `PagedCache` for each cache group."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import vllm
from vllm.distributed import get_tensor_model_parallel_rank, model_parallel_is_initialized
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs, compute_layer_kv_cache_shape_bytes, group_kernel_blocks

import kvconnector as kvc
from kvconnector_vllm.common.groups import Groups, refuse
from kvconnector_vllm.key_scheme import VARIANT_START

# These fields of a cache spec only position a page in memory or guide the scheduler. Every other field is assumed to
# affect a page's bytes, and goes into the layout's variant.
_PLACEMENT = {"block_stride_alignment", "max_tp_shards", "page_size_padded", "prefill_checkpoint_alignment"}
_LAYER_FACTS = ("isa", "kv_cache_dtype", "_k_scale_float", "_v_scale_float")


def paged_caches(config: Any, cache_config: Any, tensors: Mapping[str, Any]) -> dict[int, kvc.PagedCache]:
    """Return the cache of each group that has layers on this worker, by the group's number."""
    grouped = {name for group in cache_config.kv_cache_groups for name in group.layer_names}
    starts = {tensors[name].data_ptr() for name in grouped}
    for name in tensors.keys() - grouped:
        if tensors[name].data_ptr() not in starts:  # otherwise the layer shares another layer's KV
            refuse(f"the buffer {name!r}, which belongs to no cache group")
    caches = {}
    for number, group in enumerate(Groups.of(config, cache_config).members):
        described = cache_config.kv_cache_groups[number]
        owners = {tensors[name].data_ptr(): name for name in reversed(described.layer_names)}
        if names := sorted(owners.values()):
            for name in names:
                _check_size(name, tensors[name], _spec(described.kv_cache_spec, name), cache_config.num_blocks)
            caches[number] = kvc.PagedCache.from_tensors(
                [group_kernel_blocks(tensors[name], cache_config.num_blocks) for name in names],
                group.block_size,
                variant=_variant(config, described.kv_cache_spec, names),
                group=f"{len(names)} layers {_digest(names)}",
                shard=_shard(config, cache_config),
                window=group.window,
                value_dtype=_fp8_dtype(config.cache_config.cache_dtype),
            )
    return caches


def addresses(config: Any, tensors: Mapping[str, Any]) -> list[int]:
    """Return the addresses of the registered `tensors`, followed by those of the caches that the layers now use."""
    layers = config.compilation_config.static_forward_context
    bound = (getattr(layers.get(name), "kv_cache", None) for name in tensors)
    parts: Iterator[Any] = (part for cache in bound for part in (cache if isinstance(cache, list | tuple) else [cache]))
    return [tensor.data_ptr() for tensor in (*tensors.values(), *parts) if hasattr(tensor, "data_ptr")]


def is_replica(config: Any, cache_config: Any) -> bool:
    """Return whether a lower tensor-parallel rank holds the same KV, as with MLA. Only the lowest one saves it."""
    return bool(_tensor_rank(config) % _replicas(config, cache_config))


def _spec(group_spec: Any, name: str) -> Any:
    return group_spec.kv_cache_specs[name] if isinstance(group_spec, UniformTypeKVCacheSpecs) else group_spec


def _check_size(name: str, tensor: Any, spec: Any, blocks: int) -> None:
    """Refuse a tensor of an unexpected size, in which a block id would select the wrong bytes, or too few."""
    expected = math.prod(compute_layer_kv_cache_shape_bytes(spec, blocks))
    if tensor.shape[0] % blocks or tensor.nbytes not in (expected, blocks * spec.page_size_bytes):
        refuse(f"the cache of {name!r}, with {tensor.nbytes:,} bytes where the model's shape calls for {expected:,}")


def _fp8_dtype(cache_dtype: str) -> str | None:
    """Return the fp8 dtype of a cache that is held as uint8, or None. Other quantized caches mix in their scales."""
    if cache_dtype in ("fp8", "fp8_e4m3"):
        return str(current_platform.fp8_dtype()).removeprefix("torch.")
    return "float8_e5m2" if cache_dtype == "fp8_e5m2" else None


def _tensor_rank(config: Any) -> int:
    if model_parallel_is_initialized():
        return int(get_tensor_model_parallel_rank())
    return int(config.parallel_config.rank % config.parallel_config.tensor_parallel_size)


def _replicas(config: Any, cache_config: Any) -> int:
    return 1 if config.parallel_config.decode_context_parallel_size > 1 else int(cache_config.kv_tp_replicas)


def _shard(config: Any, cache_config: Any) -> str:
    parallel, replicas = config.parallel_config, _replicas(config, cache_config)
    size = parallel.tensor_parallel_size
    shard = f"heads {_tensor_rank(config) // replicas + 1}/{size // replicas}"
    if parallel.decode_context_parallel_size > 1:
        shard += f", tokens over {parallel.decode_context_parallel_size} by {parallel.cp_kv_cache_interleave_size}"
    return shard


def _variant(config: Any, group_spec: Any, names: list[str]) -> str:
    """Describe what decides the order of a page's bytes. Two kernels may fill the same shape differently."""
    layers = []
    for name in names:
        spec = _spec(group_spec, name)
        facts = {item.name: getattr(spec, item.name) for item in dataclasses.fields(spec)}
        facts = {key: value for key, value in facts.items() if key not in _PLACEMENT}
        if (layer := config.compilation_config.static_forward_context.get(name)) is not None:
            facts["backend"] = layer.get_attn_backend().__qualname__
            if facts["backend"] == "CPUMLABackend":
                refuse("the CPU_MLA backend, whose answers change when it goes on from a cached prefix")
            facts.update((fact, getattr(layer, fact, None)) for fact in _LAYER_FACTS)
        if "mamba_type" in facts:
            facts["convolution"] = get_conv_state_layout()
        layers.append(facts)
    cache = config.cache_config
    order = cache.kv_cache_layout
    details = _digest([layers, config.attention_config.indexer_kv_dtype])
    device = config.device_config.device_type
    return f"{VARIANT_START}{vllm.__version__} {device} {order} {cache.cache_dtype} {details}"


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
