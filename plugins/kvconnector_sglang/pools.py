"""Describes one of SGLang's host pools to the core: where its pages lie, and what their bytes mean."""

from dataclasses import dataclass
from typing import Any

import sglang
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

import kvconnector as kvc
from kvconnector_sglang.buffers import Buffers
from kvconnector_sglang.key_scheme import pool_variant

# Pages of one size can still be cut differently. A pool has only some of these.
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
# For these, a page is its tokens' KV and nothing else. Other pools add scales or padding, or count by the page.
_PLAIN_POOLS = ("AsymmetricMHATokenToKVPoolHost", "MHATokenToKVPoolHost", "MLATokenToKVPoolHost", "MambaPoolHost")
# SGLang keeps the real window, and asks for just the pages in it. The core need only know that there may be gaps.
_ANY_WINDOW = 1 << 24


@dataclass(frozen=True)
class Pool:
    """A host pool, in which a page takes `span` consecutive slots."""

    cache: kvc.PagedCache
    span: int
    buffers: Buffers

    @classmethod
    def describe(cls, name: str, host: Any, config: Any, page_size: int) -> "Pool":
        """Work out the layout of the pool `name`. Raises `ConfigError` for one that cannot be stored."""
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
            # The pool's own dtype is uint8 for every kind of fp8. Only the end of this name tells them apart.
            dtype=config.model_name.rpartition("dtype_")[2],
            variant=pool_variant(sglang.__version__, type(host).__name__, form),
            group=name,
            shard=_shard(name, host, config),
            window=_ANY_WINDOW if _has_gaps(name) else None,
            owner=buffers,
        )
        return cls(cache, span, buffers)

    def pages(self, slots: torch.Tensor, count: int) -> list[int]:
        """Return the ids of the `count` pages that `slots` make up."""
        firsts = slots[:: self.span].tolist()
        if len(slots) != count * self.span or any(first % self.span for first in firsts):
            raise ValueError(f"{len(slots)} host slots are not {count} whole pages of {self.span}")
        return [first // self.span for first in firsts]


def _regions(host: Any, span: int, pages: int, refusal: str) -> list[tuple[int, int, int]]:
    """Ask where three pages lie, so that no transfer has to ask for each piece of each page."""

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
    # Every rank holds the same MLA pages and one writes them, but even then states and MHA drafts are split by head.
    whole = config.is_rank_replicated and name != PoolName.MAMBA and not isinstance(host, MHATokenToKVPoolHost)
    heads = "all" if whole else f"{config.tp_rank}/{config.tp_size}"
    layers = f"{getattr(host, 'start_layer', None)}-{getattr(host, 'end_layer', None)}"
    stage, context = f"{config.pp_rank}/{config.pp_size}", f"{config.attn_cp_rank}/{config.attn_cp_size}"
    return f"heads {heads}, stage {stage}, layers {layers}, context {context}"


def _has_gaps(name: str) -> bool:
    """Say whether only the pages before some cuts are kept. Names that SGLang does not list are those of windows."""
    return name == PoolName.MAMBA or name.endswith(("swa", "_state")) or name not in list(PoolName)
