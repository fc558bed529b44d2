"""The shapes of cache that the tests run on, as vLLM's own specs, in layer order."""

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, MLAAttentionSpec, SlidingWindowSpec

BLOCK = 16
WINDOW = 40


def full(block_size=BLOCK, **fields):
    return FullAttentionSpec(
        block_size=block_size, **{"num_kv_heads": 2, "head_size": 4, "dtype": torch.float16} | fields
    )


def sliding(block_size=BLOCK, **fields):
    fields = {"num_kv_heads": 2, "head_size": 4, "dtype": torch.float16, "sliding_window": WINDOW} | fields
    return SlidingWindowSpec(block_size=block_size, **fields)


def latent():
    return MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16, max_tp_shards=1)


def mamba(mode="align"):
    page = full().page_size_bytes
    return MambaSpec(BLOCK, ((4, 4), (8,)), (torch.float32,) * 2, page_size_padded=page, mamba_cache_mode=mode)


KINDS = {
    "full": [full(), full()],
    "sliding": [sliding(), full(), sliding(), full()],
    "sliding only": [sliding(), sliding()],
    "mamba": [mamba(), full(), mamba(), full()],
    "mixed blocks": [sliding(2 * BLOCK, num_kv_heads=1), full()],
}
