"""With KVC_SHARED_TP_SIZE, engines of different tensor-parallel sizes share KV. The workers check every head."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVQuantMode, MLAAttentionSpec

import kvconnector as kvc
from tests.cli.conftest import cli
from tests.plugins.vllm.interface import worker
from tests.plugins.vllm.interface.kinds import BLOCK, full, latent, mamba, sliding
from tests.plugins.vllm.interface.rig import OURS, prompt

__all__ = ["cli"]

TEXT = prompt(200)
HEAD = full(num_kv_heads=1).page_size_bytes
# Each layer's kind, and its KV heads over all ranks.
MODELS = {
    "grouped": [(full, 8)] * 2,
    "many heads": [(full, 16)] * 2,
    "replicated": [(full, 2)] * 2,
    "partly replicated": [(full, 4)] * 2,
    "one head": [(full, 1)] * 2,
    "mla": [(latent, None)] * 2,
    "sliding": [(sliding, 8), (full, 8)],
    "unlike layers": [(full, 8), (full, 2), (latent, None)],
}


@pytest.fixture
def engine(start):
    def engine(name, ranks, shared=8, role=None, **options):
        layers = [kind(num_kv_heads=max(1, heads // ranks)) if heads else kind() for kind, heads in MODELS[name]]
        transfer = OURS | {"kv_connector_extra_config": {"shared_tp_size": shared, "role": role}}
        heads = [heads or 1 for _, heads in MODELS[name]]
        return start(layers, heads=heads, transfer=transfer, adjust=with_ranks(ranks), **options)

    return engine


def with_ranks(ranks):
    """The tiny checkpoint has too few attention heads for vLLM to accept 8 ranks, and only its weights are used."""

    def adjust(config):
        config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = ranks

    return adjust


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("writer", "reader"), [(8, 2), (2, 8)])
def test_engine_loads_what_one_of_another_size_stored(engine, name, writer, reader):
    assert [engine(name, writer).run(TEXT), engine(name, reader).run(TEXT)] == [0, 192]


@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_physical_order_is_cut_by_head(engine, layout):
    assert [engine("many heads", ranks, shared=4, layout=layout).run(TEXT) for ranks in (4, 1)] == [0, 192]


def test_kernel_blocks_are_cut_by_head(engine):
    assert [engine("grouped", ranks, kernel_block_size=4).run(TEXT) for ranks in (4, 2)] == [0, 192]


def test_sizes_that_do_not_divide_each_other_share_through_their_multiple(engine, monkeypatch):
    monkeypatch.setitem(MODELS, "twelve", [(full, 12)])
    assert [engine("twelve", ranks, shared=6).run(TEXT) for ranks in (2, 3)] == [0, 192]


def test_prefill_pool_of_eight_ranks_hands_over_to_decode_pools_of_two_and_four(engine):
    prefill = engine("grouped", 8, role="prefill")
    name = prefill.add(TEXT, 1)
    prefill.until(lambda: name in prefill.ended)
    assert [engine("grouped", ranks, role="decode").run(TEXT) for ranks in (2, 4)] == [192, 192]


def test_head_that_several_ranks_hold_is_saved_by_one(engine):
    writer = engine("replicated", 8)
    writer.run(TEXT)
    assert writer.count("bytes", "save") == 12 * 2 * 2 * HEAD


def test_block_that_lacks_one_head_is_no_hit_and_a_lost_head_is_recomputed(engine, faults):
    def lose_the_tail(request):
        if "7/8" in request.layout.shard:
            request.wanted = request.wanted[:5]

    faults.before["save"] = lose_the_tail
    engine("grouped", 8).run(TEXT, 1)
    faults.lose(3, shard="2/8")
    reader = engine("grouped", 2)
    assert (reader.run(TEXT), reader.count("tokens_matched")) == (3 * BLOCK, 5 * BLOCK)


def test_engine_without_the_setting_shares_nothing_even_at_that_size(engine):
    assert [engine("grouped", 8, shared).run(TEXT) for shared in (8, None, None)] == [0, 0, 192]
    assert engine("grouped", 2, None).run(TEXT) == 0


def test_latent_cache_has_the_same_keys_with_and_without_the_setting(engine):
    assert [engine("mla", 2, shared).run(TEXT) for shared in (None, 8)] == [0, 192]


def test_explain_finds_every_shard(engine, cli, llama):
    engine("grouped", 2).run(TEXT)
    report = cli("explain", llama, "--token-ids", TEXT, "--json").json
    found = {row["shard"]: row["prefix"]["stored_tokens"] for row in report["identities"]}
    assert found == {f"shared heads {at}/8": 192 for at in range(1, 9)}
    assert not report["comparisons"]


def context_parallel(config):
    config.parallel_config.decode_context_parallel_size = 2


def rocm_backend(config):
    layer = SimpleNamespace(get_attn_backend=AttentionBackendEnum.ROCM_ATTN.get_class)
    config.compilation_config.static_forward_context["model.layers.0.attn"] = layer


ONE = {"num_kv_heads": 1}


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (mamba(), {}, "recurrent state"),
        (latent(), {"adjust": context_parallel}, "decode context parallelism"),
        (MLAAttentionSpec(BLOCK, **ONE, head_size=8, dtype=torch.float16), {}, "does not declare"),
        (full(**ONE, kv_quant_mode=KVQuantMode.INT8_PER_TOKEN_HEAD), {}, "INT8_PER_TOKEN_HEAD.*scales"),
        (full(**ONE, num_head_slots=2, state_content_bytes=8), {}, "packs several heads"),
        (full(**ONE), {"adjust": rocm_backend}, "RocmAttentionBackend"),
        (full(num_kv_heads=2), {}, "2 KV heads on a rank are not an even share of 2"),
        (full(**ONE), {"parallel": {"tensor_parallel_size": 4}}, "which ranks hold the same KV head"),
    ],
)
def test_cache_that_cannot_be_cut_by_head_is_refused_with_the_reason(start, monkeypatch, layer, options, reason):
    monkeypatch.setenv("KVC_SHARED_TP_SIZE", "8")
    with pytest.raises(kvc.ConfigError, match=f"{reason}.*unset KVC_SHARED_TP_SIZE"):
        start([layer], **{"parallel": {"tensor_parallel_size": 2}} | options)


def test_size_that_is_no_multiple_of_the_engines_is_refused(engine):
    with pytest.raises(kvc.ConfigError, match=r"KVC_SHARED_TP_SIZE=6 is not a multiple of .* 4"):
        engine("grouped", 4, shared=6)


@pytest.mark.parametrize(("heads", "ranks"), [((4, 4), 8), ((4, 8), 2)])
def test_draft_model_says_how_many_heads_its_layer_has(start, monkeypatch, heads, ranks):
    names = [f"model.layers.{number}.attn" for number in range(2)]
    monkeypatch.setattr(worker.Worker, "get_model", lambda own: worker.module(names[:1], own.heads))
    monkeypatch.setattr(worker.Worker, "get_draft_model", lambda own: worker.module(names[1:], own.heads))

    def adjust(config):
        with_ranks(ranks)(config)
        monkeypatch.setattr(type(config.model_config), "get_total_num_kv_heads", lambda _: heads[0])

    transfer = OURS | {"kv_connector_extra_config": {"shared_tp_size": 8}}
    kinds = [full(num_kv_heads=max(1, total // ranks)) for total in heads]
    rig = start(kinds, heads=heads, adjust=adjust, transfer=transfer)
    assert [rig.run(TEXT), rig.run(TEXT)] == [0, 192]
