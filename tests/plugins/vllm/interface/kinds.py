"""The shapes of cache that the tests run on, as vLLM's own specs, in layer order."""

import torch
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    CircularBufferSpec,
    FullAttentionSpec,
    MambaSpec,
    MLAAttentionSpec,
    SlidingWindowMLASpec,
    SlidingWindowSpec,
)

BLOCK = 16
WINDOW = 40
CHUNK = 80
EVERY_WINDOW = {"prefix_cache_retention_interval": None}  # so that a prompt can be resumed from any block


def full(block_size=BLOCK, **fields):
    return FullAttentionSpec(
        block_size=block_size, **{"num_kv_heads": 2, "head_size": 4, "dtype": torch.float16} | fields
    )


def sliding(block_size=BLOCK, **fields):
    fields = {"num_kv_heads": 2, "head_size": 4, "dtype": torch.float16, "sliding_window": WINDOW} | fields
    return SlidingWindowSpec(block_size=block_size, **fields)


def latent():
    return MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16, max_tp_shards=1)


def chunked(chunk=CHUNK):
    return ChunkedLocalAttentionSpec(
        BLOCK, num_kv_heads=2, head_size=4, dtype=torch.float16, attention_chunk_size=chunk
    )


def ring(capacity=8):
    return CircularBufferSpec(capacity, num_kv_heads=1, head_size=8, head_size_v=0, dtype=torch.float16)


def replayed():
    fields = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float16, "sliding_window": 2 * BLOCK}
    return SlidingWindowMLASpec(block_size=BLOCK, bounded_replay=True, **fields)


def mamba(mode="align"):
    page = full().page_size_bytes
    return MambaSpec(BLOCK, ((4, 4), (8,)), (torch.float32,) * 2, page_size_padded=page, mamba_cache_mode=mode)


KINDS = {
    "full": [full(), full()],
    "sliding": [sliding(), full(), sliding(), full()],
    "sliding only": [sliding(), sliding()],
    "mamba": [mamba(), full(), mamba(), full()],
    "mixed blocks": [sliding(2 * BLOCK, num_kv_heads=1), full()],
    "chunked": [chunked(), chunked(), full()],
    "replayed": [replayed(), latent()],
}
