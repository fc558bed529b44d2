"""Reads vLLM's cache groups, and refuses at start-up any configuration whose KV cannot be restored exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from vllm.v1.kv_cache_interface import iter_layer_specs

import kvconnector as kvc

# Specs are matched by their exact class, since a subclass may keep more state or drop blocks by another rule.
_SLIDING = ("SlidingWindowSpec", "SlidingWindowMLASpec")
_CHUNKED = "ChunkedLocalAttentionSpec"
KINDS = ("FullAttentionSpec", "MLAAttentionSpec", *_SLIDING, _CHUNKED, "MambaSpec", "CircularBufferSpec")


@dataclass(frozen=True)
class Group:
    """One cache group: the layers that share a block table.

    `number` is its place among vLLM's groups. `window` is how many tokens before a cut the layers need, or None for
    all. With `is_chunked` they need only those since the last multiple of `window`. `is_state` marks Mamba's state.
    """

    number: int
    block_size: int
    window: int | None
    is_state: bool = False
    is_chunked: bool = False

    def needed_at(self, cut: int) -> range:
        """Return the places of the blocks that the layers need in order to resume at token `cut`."""
        tokens = cut if self.window is None else cut % self.window if self.is_chunked else min(cut, self.window)
        return range((cut - tokens) // self.block_size, cut // self.block_size)


@dataclass(frozen=True)
class Groups:
    """A model's cache groups that are stored, in vLLM's order.

    vLLM's own prefix cache leaves two kinds out, and so does the store. A ring of tokens that await compression is
    empty wherever a block ends in every group. A replayed window is computed again from the last `replayed` tokens of
    a hit. `left_out` has the block sizes of those groups.
    """

    members: tuple[Group, ...]
    left_out: tuple[int, ...] = ()
    replayed: int = 0

    @classmethod
    def of(cls, config: Any, cache_config: Any) -> Groups:
        """Read the groups from a `VllmConfig` and a `KVCacheConfig`. Raises `ConfigError` for what is not supported."""
        _check_deployment(config)
        members: list[Group] = []
        left_out, replayed = [], 0
        for number, group in enumerate(cache_config.kv_cache_groups):
            if group.host_resident or not group.enable_kv_transfer:
                refuse("a cache group that vLLM keeps from connectors, as with HiSparse")
            specs = iter_layer_specs(group.kv_cache_spec)
            kinds = {(_group(number, spec, config), spec.prefix_cacheable) for spec in specs}
            if len(kinds) > 1:
                refuse("a cache group whose layers differ in window or block size")
            ((kind, is_stored),) = kinds
            if is_stored:
                members.append(kind)
            else:
                left_out.append(kind.block_size)
                replayed = max(replayed, group.kv_cache_spec.prefix_replay_tokens)
        if not members:
            refuse("a model without a KV cache that a later request could use")
        return cls(tuple(members), tuple(left_out), replayed)

    @cached_property
    def block_size(self) -> int:
        """The block size of this engine's prefixes, which divides the block size of every group."""
        return math.gcd(*(group.block_size for group in self.members))

    @cached_property
    def stride(self) -> int:
        """The distance in tokens between two positions at which a block ends in every group."""
        return math.lcm(*(group.block_size for group in self.members), *self.left_out)

    @property
    def resumes_anywhere(self) -> bool:
        """Whether vLLM can use the first part of a load that failed, which needs a single full-attention group."""
        return len(self.members) == 1 and self.members[0].window is None and not self.left_out


def steps_with_others(config: Any) -> bool:
    """Return whether other engines take each step together with this one, as data-parallel ranks of an MoE model do."""
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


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


def _group(number: int, spec: Any, config: Any) -> Group:
    kind = type(spec).__name__
    if kind not in KINDS:
        refuse(f"a cache group of kind {kind}")
    if getattr(spec, "non_causal", False):
        refuse("non-causal attention, where a block depends on the tokens after it")
    if kind == "MambaSpec":
        if spec.mamba_cache_mode != "align":
            refuse("Mamba layers whose state vLLM does not keep at block ends", "pass --enable-prefix-caching")
        return Group(number, spec.block_size, 1, is_state=True)
    block_size = spec.block_size * (config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1)
    if kind in _SLIDING:
        return Group(number, block_size, max(1, spec.sliding_window - 1 + spec.extra_retained_tokens))
    if kind == _CHUNKED:
        return Group(number, block_size, spec.attention_chunk_size, is_chunked=True)
    return Group(number, block_size, None)
