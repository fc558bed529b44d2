"""Describes one of SGLang's host pools to the core, as a `PagedCache` with the address and layout of its pages."""

from dataclasses import dataclass
from typing import Any

import sglang
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

import kvconnector as kvc
from kvconnector_sglang.buffers import Buffers
from kvconnector_sglang.key_scheme import pool_variant

# The pool attributes that go into the layout's variant, since pages of equal size can still be arranged differently. A
# pool has only some of them.
_FORM = (
    "conv_dtype",
    "conv_state_shapes",
    "dsa_kv_cache_store_fp8",
    "dtype",
    "head_dim",
    "head_num",
    "kv_cache_dim",
    "kv_lora_rank",
    "layer_num",
    "layout",
    "page_size",
    "qk_rope_head_dim",
    "storage_format_tag",
    "temporal_dtype",
    "temporal_state_shape",
    "v_head_dim",
)
# In these pools a page holds only its tokens' KV, so its size can be checked. Other pools add scales or padding, or
# report their size by the page.
_PLAIN_POOLS = ("AsymmetricMHATokenToKVPoolHost", "MHATokenToKVPoolHost", "MLATokenToKVPoolHost", "MambaPoolHost")
# The window given for any pool with gaps. SGLang knows the real one, and asks only for the pages in it. The core need
# only know that some pages of a prefix may be missing.
_ANY_WINDOW = 1 << 24


@dataclass(frozen=True)
class Pool:
    """A host pool, in which a page takes `span` consecutive slots."""

    cache: kvc.PagedCache
    span: int
    buffers: Buffers

    @classmethod
    def describe(cls, name: str, host: Any, config: Any, page_size: int) -> "Pool":
        """Describe the pool `host`, which SGLang calls `name`. `config` is SGLang's storage configuration.

        Raises `ConfigError` for a pool that cannot be stored.
        """
        span = l3_page_span(host)
        pages = host.size // span
        form = {field: str(getattr(host, field)) for field in _FORM if hasattr(host, field)}
        refusal = f"kvconnector cannot store SGLang's {name} pool ({type(host).__name__}, layout {host.layout})"
        regions = _regions(host, span, pages, refusal)
        _check_size(host, sum(size for _, _, size in regions), refusal)
        try:
            buffers = Buffers(host, [range(at, at + (pages - 1) * stride + size) for at, stride, size in regions])
        except LookupError:
            raise kvc.ConfigError(f"{refusal}, whose {pages} pages do not all lie inside its buffers") from None
        cache = kvc.PagedCache.from_addresses(
            regions,
            page_size,
            num_blocks=pages,
            # The pool's own dtype is uint8 for every kind of fp8. SGLang appends the real one to `model_name`.
            dtype=config.model_name.rpartition("dtype_")[2],
            variant=pool_variant(sglang.__version__, type(host).__name__, form),
            group=name,
            shard=_shard(name, host, config),
            window=_ANY_WINDOW if _has_gaps(name) else None,
            owner=buffers,
        )
        return cls(cache, span, buffers)

    def pages(self, slots: torch.Tensor, count: int) -> list[int]:
        """Return the ids of the `count` pages that `slots` make up. Raises `ValueError` if they are not whole pages."""
        firsts = slots[:: self.span].tolist()
        if len(slots) != count * self.span or any(first % self.span for first in firsts):
            raise ValueError(f"{len(slots)} host slots are not {count} whole pages of {self.span}")
        return [first // self.span for first in firsts]


def _regions(host: Any, span: int, pages: int, refusal: str) -> list[tuple[int, int, int]]:
    """Return the first address, the stride and the size of each piece of a page.

    They are worked out from three pages, so that a transfer need not ask SGLang for the addresses of every page.
    """

    def pieces(page: int) -> list[tuple[int, int]]:
        addresses, sizes = host.get_page_buffer_meta(torch.arange(page * span, (page + 1) * span))
        return [piece for piece in zip(_flat(addresses), _flat(sizes), strict=True) if piece[1]]

    try:
        first, second, last = pieces(0), pieces(min(1, pages - 1)), pieces(pages - 1)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise kvc.ConfigError(f"{refusal}, which gives no addresses for its pages: {error}") from None
    regions = [(at, (then - at) or size, size) for (at, size), (then, _) in zip(first, second, strict=True)]
    if last != [(at + (pages - 1) * stride, size) for at, stride, size in regions]:
        raise kvc.ConfigError(f"{refusal}, whose pages are not evenly spaced")
    return regions


def _check_size(host: Any, page_bytes: int, refusal: str) -> None:
    if type(host).__name__ not in _PLAIN_POOLS or host.layout.endswith("kv_split"):
        return
    if page_bytes != (expected := host.get_size_per_token() * host.page_size):
        raise kvc.ConfigError(f"{refusal}, which reports pages of {page_bytes} bytes where its shape gives {expected}")


def _flat(values: list[Any]) -> list[int]:
    return [int(item) for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def _shard(name: str, host: Any, config: Any) -> str:
    # With MLA every rank holds the same pages, and one rank saves them. Even then, Mamba state and an MHA draft model's
    # KV are split by head.
    whole = config.is_rank_replicated and name != PoolName.MAMBA and not isinstance(host, MHATokenToKVPoolHost)
    heads = "all" if whole else f"{config.tp_rank}/{config.tp_size}"
    layers = f"{getattr(host, 'start_layer', None)}-{getattr(host, 'end_layer', None)}"
    stage, context = f"{config.pp_rank}/{config.pp_size}", f"{config.attn_cp_rank}/{config.attn_cp_size}"
    return f"heads {heads}, stage {stage}, layers {layers}, context {context}"


def _has_gaps(name: str) -> bool:
    """Return whether the pool stores only some pages of a prefix, as one for a window or for Mamba state does.

    A name that is not in `PoolName` belongs to a sliding-window pool.
    """
    return name == PoolName.MAMBA or name.endswith(("swa", "_state")) or name not in list(PoolName)
