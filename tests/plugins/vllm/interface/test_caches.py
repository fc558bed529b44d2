"""Every shape of cache comes back exactly, is shared only with its like, or is refused by name."""

import pytest
import torch
from vllm.config import PoolerConfig
from vllm.v1.kv_cache_interface import (
    KVQuantMode,
    RSWASpec,
    SlidingWindowMLASpec,
)

import kvconnector as kvc
from tests.plugins.vllm.interface.kinds import BLOCK, KINDS, full, latent, mamba, sliding
from tests.plugins.vllm.interface.rig import prompt

LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
TP2 = {"tensor_parallel_size": 2}
PP2 = {"pipeline_parallel_size": 2}
TEXT = prompt(200)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_physical_order_restores_exactly(start, layout):
    assert start(layout=layout).run(TEXT) == 0
    reader = start(layout=layout, blocks=77)
    assert reader.run(TEXT) == 192
    assert reader.workers[0].computed == 8 + 1


def test_physical_orders_share_nothing(start):
    assert [start(layout=layout).run(TEXT) for layout in LAYOUTS] == [0] * 6


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache_restores_after_chunked_prefill(start, kind, asynchronous):
    assert start(kind, chunk=40, asynchronous=asynchronous).run(TEXT) == 0
    assert start(kind, asynchronous=asynchronous).run(TEXT) == 192


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
def test_padding_of_a_page_is_not_stored(start, layout):
    layers = [full(page_size_padded=1024)] * 2
    writer = start(layers, layout=layout)
    writer.run(TEXT)
    assert writer.count("bytes", "save") == 12 * 2 * full().page_size_bytes
    assert start(layers, layout=layout).run(TEXT) == 192


def test_block_split_into_kernel_blocks_restores_and_is_its_own_layout(start):
    start(kernel_block_size=4, layout="LBHNC").run(TEXT)
    assert start(kernel_block_size=4, layout="LBHNC").run(TEXT) == 192
    assert start(kernel_block_size=8, layout="LBHNC").run(TEXT) == 0


def test_layers_of_different_sizes_in_one_group_restore(start):
    layers = [full(), full(head_size=8)]
    start(layers).run(TEXT)
    assert start(layers).run(TEXT) == 192


def test_the_two_kinds_of_fp8_share_nothing(start):
    layers = [full(dtype=torch.uint8, head_size=8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)] * 2
    hits = [start(layers, cache={"cache_dtype": kind}).run(TEXT) for kind in ("fp8_e4m3", "fp8_e5m2", "fp8_e4m3")]
    assert hits == [0, 0, 192]


def test_window_group_loads_only_its_window(start):
    start("sliding").run(TEXT)
    reader = start("sliding")
    reader.run(TEXT)
    assert reader.count("bytes", "load") == (12 + 3) * 2 * full().page_size_bytes


def test_attention_without_the_recurrent_state_is_no_hit(start):
    start("mamba").run(TEXT)
    assert start("mamba").run(TEXT[:100] + prompt(50, seed=1)) == 0
    assert start("mamba").run(TEXT + prompt(50, seed=1)) == 192


@pytest.mark.parametrize("kind", ["full", "sliding", "mamba"])
@pytest.mark.parametrize("parallel", [TP2, PP2, TP2 | PP2], ids=["tp", "pp", "both"])
def test_each_rank_gets_its_own_shard_back(start, kind, parallel):
    start(kind, parallel=parallel).run(TEXT)
    assert start(kind, parallel=parallel).run(TEXT) == 192
    assert start(kind).run(TEXT) == 0


def test_pipeline_stage_may_lack_a_group(start):
    layers = [sliding(), sliding(), full(), full()]
    start(layers, parallel=PP2).run(TEXT)
    assert start(layers, parallel=PP2).run(TEXT) == 192


def test_context_parallel_ranks_get_their_own_tokens_back(start):
    def spread(config):
        config.parallel_config.decode_context_parallel_size = 2

    start([latent()] * 2, parallel=TP2, adjust=spread).run(TEXT)
    assert start([latent()] * 2, parallel=TP2, adjust=spread).run(TEXT) == 192
    assert start([latent()] * 2, parallel=TP2).run(TEXT) == 0


def test_block_that_one_shard_lacks_is_no_hit(start, faults):
    def lose_the_tail(request):
        if "2/2" in request.layout.shard:
            request.wanted = request.wanted[:5]

    faults.before["save"] = lose_the_tail
    start(parallel=TP2).run(TEXT)
    reader = start(parallel=TP2)
    assert reader.run(TEXT) == reader.count("tokens_matched") == 5 * BLOCK


def test_latent_cache_is_stored_once_for_all_ranks(start):
    writer = start([latent()] * 2, parallel=TP2)
    writer.run(TEXT)
    assert writer.count("bytes", "save") == 12 * 2 * latent().page_size_bytes
    assert start([latent()] * 2, parallel={"tensor_parallel_size": 4}).run(TEXT) == 192


SHAPE = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 4, "dtype": torch.float16}


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (mamba("none"), "Mamba layers.*--enable-prefix-caching"),
        (RSWASpec(**SHAPE, rswa_window=64), "RSWASpec"),
        (
            SlidingWindowMLASpec(**SHAPE, sliding_window=64, bounded_replay=True),
            "without a KV cache that a later request could use",
        ),
        (full(non_causal=True), "non-causal"),
    ],
)
def test_group_that_cannot_be_restored_is_refused_by_name(start, layer, named):
    with pytest.raises(kvc.ConfigError, match=named):
        start([layer, layer])


@pytest.mark.parametrize(
    ("part", "option", "value", "named"),
    [
        ("parallel_config", "distributed_executor_backend", "external_launcher", "external_launcher"),
        ("attention_config", "use_non_causal", True, "non-causal"),
        ("cache_config", "use_replayssm", True, "use_replayssm"),
        ("model_config", "pooler_config", PoolerConfig(seq_pooling_type="MEAN"), "pooling model"),
    ],
)
def test_deployment_that_cannot_be_served_is_refused_by_name(start, part, option, value, named):
    with pytest.raises(kvc.ConfigError, match=named):
        start(parallel=TP2, adjust=lambda config: setattr(getattr(config, part), option, value))


def test_buffer_outside_every_group_is_refused_but_a_shared_layer_is_not(start):
    worker = start().workers[0]
    worker.connector.shutdown()
    first = next(iter(worker.tensors.values()))
    worker.connector.register_kv_caches(worker.tensors | {"sharing": first})
    with pytest.raises(kvc.ConfigError, match="'indexer'"):
        worker.connector.register_kv_caches(worker.tensors | {"indexer": torch.zeros_like(first)})


def test_local_store_alone_is_refused_with_workers_on_another_node(start, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.worker.side.socket", type("Elsewhere", (), {"gethostname": lambda: "other"}))
    with pytest.raises(kvc.ConfigError, match=r"other nodes.*KVC_BACKEND"):
        start()
