"""Describes one worker's KV tensors to the core, as a `PagedCache` for each shard of each cache group."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import vllm
from vllm.distributed import get_tensor_model_parallel_rank, model_parallel_is_initialized
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs, compute_layer_kv_cache_shape_bytes, group_kernel_blocks

import kvconnector as kvc
from kvconnector_vllm.common.groups import Group, Groups, refuse
from kvconnector_vllm.key_scheme import VARIANT_START
from kvconnector_vllm.worker.heads import HeadShards

# These fields of a cache spec only position a page in memory or guide the scheduler. Every other field is assumed to
# affect a page's bytes, and goes into the layout's variant.
_PLACEMENT = {"block_stride_alignment", "max_tp_shards", "page_size_padded", "prefill_checkpoint_alignment"}
_LAYER_FACTS = ("isa", "kv_cache_dtype", "_k_scale_float", "_v_scale_float")


class Held(NamedTuple):
    """One shard that a worker holds. `group` is the place of its cache group in `Groups.members`."""

    group: int
    cache: kvc.PagedCache
    is_replica: bool
    """Whether a lower tensor-parallel rank holds the same KV, as with MLA. Only the lowest one saves it."""


def held_shards(
    config: Any, cache_config: Any, tensors: Mapping[str, Any], models: list[Any], shared_size: int | None
) -> list[Held]:
    """Return this worker's shards of the groups that are stored. `shared_size` is KVC_SHARED_TP_SIZE.

    Without that, each group that has layers on this worker is one shard. Raises `ConfigError` for what is refused.
    """
    grouped = {name for group in cache_config.kv_cache_groups for name in group.layer_names}
    starts = {tensors[name].data_ptr() for name in grouped}
    for name in tensors.keys() - grouped:
        if tensors[name].data_ptr() not in starts:  # otherwise the layer shares another layer's KV
            refuse(f"the buffer {name!r}, which belongs to no cache group")
    groups, rank, replicas = Groups.of(config, cache_config), _tensor_rank(config), _replicas(config, cache_config)
    heads = HeadShards(config, models, rank, shared_size) if shared_size else None

    def describe(group: Group, specs: Mapping[str, Any], shard: str, part: slice = slice(None)) -> kvc.PagedCache:
        return kvc.PagedCache.from_tensors(
            [group_kernel_blocks(tensors[name][:, part] if heads else tensors[name], blocks) for name in specs],
            group.block_size,
            variant=_variant(config, specs, groups.replayed),
            group=f"{len(specs)} layers {_digest(list(specs))}",
            shard=shard,
            window=group.window,
            chunked=group.is_chunked,
            value_dtype=_fp8_dtype(config.cache_config.cache_dtype),
        )

    held, blocks = [], cache_config.num_blocks
    for place, group in enumerate(groups.members):
        described = cache_config.kv_cache_groups[group.number]
        owners = {tensors[name].data_ptr(): name for name in reversed(described.layer_names)}
        specs = {name: _spec(described.kv_cache_spec, name) for name in sorted(owners.values())}
        for name, spec in specs.items():
            _check_size(name, tensors[name], spec, blocks)
        if heads:
            cuts = heads.cut(specs, tensors)
            held += [Held(place, describe(group, cut.specs, cut.name, cut.heads), cut.is_replica) for cut in cuts]
        elif specs:
            held.append(Held(place, describe(group, specs, _shard(config, cache_config)), bool(rank % replicas)))
    return held


def addresses(config: Any, tensors: Mapping[str, Any]) -> list[int]:
    """Return the addresses of the registered `tensors`, followed by those of the caches that the layers now use."""
    layers = config.compilation_config.static_forward_context
    bound = (getattr(layers.get(name), "kv_cache", None) for name in tensors)
    parts: Iterator[Any] = (part for cache in bound for part in (cache if isinstance(cache, list | tuple) else [cache]))
    return [tensor.data_ptr() for tensor in (*tensors.values(), *parts) if hasattr(tensor, "data_ptr")]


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


def _variant(config: Any, specs: Mapping[str, Any], replayed: int) -> str:
    """Describe what decides the order of a page's bytes. Two kernels may fill the same shape differently."""
    layers = []
    for name, spec in specs.items():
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
    # What is computed after a replayed window differs from what follows a stored one.
    details = _digest([layers, config.attention_config.indexer_kv_dtype, *([replayed] if replayed else [])])
    device = config.device_config.device_type
    return f"{VARIANT_START}{vllm.__version__} {device} {order} {cache.cache_dtype} {details}"


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
