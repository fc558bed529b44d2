"""Reads vLLM's cache groups, and refuses at start-up any configuration whose KV cannot be restored exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from vllm.v1.kv_cache_interface import iter_layer_specs

import kvconnector as kvc

# Specs are matched by their exact class, since a subclass may keep more state or drop blocks by another rule.
_FULL = ("FullAttentionSpec", "MLAAttentionSpec")
_SLIDING = ("SlidingWindowSpec", "SlidingWindowMLASpec")
_REMEDIES = {"ChunkedLocalAttentionSpec": "pass --disable-hybrid-kv-cache-manager"}


@dataclass(frozen=True)
class Group:
    """One cache group: the layers that share a block table.

    `window` is how many tokens before a cut the layers need, or None for all. `is_state` marks Mamba's recurrent state.
    """

    block_size: int
    window: int | None
    is_state: bool = False


@dataclass(frozen=True)
class Groups:
    """All of a model's cache groups, in vLLM's order."""

    members: tuple[Group, ...]

    @classmethod
    def of(cls, config: Any, cache_config: Any) -> Groups:
        """Read the groups from a `VllmConfig` and a `KVCacheConfig`. Raises `ConfigError` for what is not supported."""
        _check_deployment(config)
        if not cache_config.kv_cache_groups:
            refuse("a model without a KV cache")
        members: list[Group] = []
        for group in cache_config.kv_cache_groups:
            if group.host_resident or not group.enable_kv_transfer:
                refuse("a cache group that vLLM keeps from connectors, as with HiSparse")
            kinds = {_group(spec, config) for spec in iter_layer_specs(group.kv_cache_spec)}
            if len(kinds) > 1:
                refuse("a cache group whose layers differ in window or block size")
            members.extend(kinds)
        return cls(tuple(members))

    @cached_property
    def block_size(self) -> int:
        """The block size of this engine's prefixes, which divides the block size of every group."""
        return math.gcd(*(group.block_size for group in self.members))

    @cached_property
    def stride(self) -> int:
        """The distance in tokens between two positions at which a block ends in every group."""
        return math.lcm(*(group.block_size for group in self.members))

    @property
    def resumes_anywhere(self) -> bool:
        """Whether vLLM can use the first part of a load that failed, which needs a single full-attention group."""
        return len(self.members) == 1 and self.members[0].window is None


def refuse(what: str, remedy: str | None = None) -> NoReturn:
    """Raise the `ConfigError` that stops the engine from starting with `what`."""
    raise kvc.ConfigError(f"kvconnector does not support {what}: {remedy or 'start vLLM without it'}")


def _check_deployment(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        refuse("prefill context parallelism")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        refuse("the external_launcher executor on several ranks, whose schedulers would disagree", "use mp or ray")
    if config.model_config.is_diffusion or config.attention_config.use_non_causal:
        refuse("non-causal attention, where a block depends on the tokens after it")
    if config.model_config.pooler_config and not config.model_config.is_prefix_caching_supported:
        refuse("a pooling model that reads every token's output, which a hit would skip")
    for option in ("use_replayssm", "use_kda_recoverssm"):
        if getattr(config.cache_config, option):
            refuse(f"{option}, which changes how recurrent state is kept", "turn it off")


def _group(spec: Any, config: Any) -> Group:
    kind = type(spec).__name__
    if kind not in (*_FULL, *_SLIDING, "MambaSpec"):
        refuse(f"a cache group of kind {kind}", _REMEDIES.get(kind))
    if not spec.prefix_cacheable:
        refuse(f"a {kind} group that vLLM rebuilds by replay", "pass --no-swa-bounded-replay")
    if getattr(spec, "non_causal", False):
        refuse("non-causal attention, where a block depends on the tokens after it")
    if kind == "MambaSpec":
        if spec.mamba_cache_mode != "align":
            refuse("Mamba layers whose state vLLM does not keep at block ends", "pass --enable-prefix-caching")
        return Group(spec.block_size, 1, is_state=True)
    block_size = spec.block_size * (config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1)
    if kind in _SLIDING:
        return Group(block_size, max(1, spec.sliding_window - 1 + spec.extra_retained_tokens))
    return Group(block_size, None)
