"""Groups that need only the tokens before a cut store only those, and groups that vLLM rebuilds store nothing."""

import pytest
from vllm.v1.core.kv_cache_coordinator import replay_boundaries
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from tests.plugins.vllm.interface.kinds import BLOCK, chunked, full, latent, replayed, ring, sliding
from tests.plugins.vllm.interface.rig import prompt

TEXT = prompt(400)
PAGE = full().page_size_bytes


def fork(seed):
    return TEXT[:200] + prompt(100, seed)


@pytest.mark.parametrize("interval", [0, 128, None])
@pytest.mark.parametrize("chunk", [40, 512])
def test_window_group_stores_the_blocks_that_vllms_own_cache_keeps(start, faults, interval, chunk):
    saved = set()
    faults.before["save"] = lambda request: saved.update(request.wanted if request.layout.window else ())
    start("sliding", chunk=chunk, cache={"prefix_cache_retention_interval": interval}).run(TEXT[:390], 1)
    boundaries = replay_boundaries(390, BLOCK, use_eagle=False)
    mask = SlidingWindowManager.reachable_block_mask(0, 24, BLOCK, sliding(), False, interval, boundaries)
    assert saved == {at for at in range(24) if mask is None or mask[at]}
    assert len(saved) == {0: 3, 128: 9, None: 24}[interval]


def test_prompt_that_ends_with_a_block_serves_itself_and_a_longer_one(start):
    rig = start("sliding")
    assert [rig.run(text, 1) for text in (TEXT[:192], TEXT[:192], TEXT[:250])] == [0, 176, 192]


@pytest.mark.parametrize("caching", [False, True])
def test_window_is_stored_where_a_second_prompt_parts_from_the_first(start, caching):
    assert [start("sliding", chunk=40, caching=caching).run(fork(seed)) for seed in (1, 2, 3)] == [0, 0, 192]


@pytest.mark.parametrize(
    ("kind", "interval", "hit"), [("sliding", 128, 128), ("sliding", None, 192), ("sliding only", 0, 192)]
)
def test_second_prompt_resumes_at_the_last_window_that_was_kept(start, kind, interval, hit):
    rig = start(kind, chunk=40, cache={"prefix_cache_retention_interval": interval})
    assert [rig.run(fork(seed)) for seed in (1, 2)] == [0, hit]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("layers", [[sliding(), full()], [sliding(4, sliding_window=8), full(64)], [chunked(), full()]])
def test_next_turn_resumes_wherever_the_output_was_cut_off(start, layers, asynchronous):
    rig = start(layers, asynchronous=asynchronous, blocks=400, layout="BLHNC")
    name = rig.add(TEXT[:150], 300)
    rig.until(lambda: len(rig.generated[name]) >= 180)
    rig.abort(name)
    rig.drain()
    assert rig.run(TEXT[:150] + rig.generated[name] + TEXT[:20]) == 320


@pytest.mark.parametrize(
    ("chunk", "length", "blocks"), [(80, 70, 4), (80, 161, 0), (80, 200, 2), (72, 200, 3), (8192, 200, 12)]
)
def test_chunked_group_loads_only_the_chunk_that_the_hit_ends_in(start, chunk, length, blocks):
    layers, hit = [chunked(chunk), full()], (length - 1) // BLOCK
    start(layers, chunk=48).run(TEXT)
    reader = start(layers)
    assert reader.run(TEXT[:length]) == hit * BLOCK
    assert reader.count("bytes", "load") == (hit + blocks) * PAGE


def test_pipeline_stage_with_only_chunked_layers_may_need_nothing(start):
    options = {"parallel": {"pipeline_parallel_size": 2}}
    start([chunked(), full()], **options).run(TEXT)
    reader = start([chunked(), full()], **options)
    assert reader.run(TEXT[:161]) == reader.count("tokens_loaded") == 160


@pytest.mark.parametrize(("capacity", "hit"), [(8, 208), (32, 192)])
def test_ring_is_not_stored_and_a_hit_ends_where_it_is_empty(start, capacity, hit):
    layers = [ring(capacity), latent()]
    writer = start(layers, layout="BLHNC")
    writer.run(TEXT[:210])
    assert writer.count("bytes", "save") == hit // BLOCK * latent().page_size_bytes
    assert start(layers, layout="BLHNC").run(TEXT[:210]) == hit


def test_replayed_window_is_not_stored_and_is_computed_again(start):
    writer, reader = start("replayed"), start("replayed")
    writer.run(TEXT[:200])
    assert writer.count("bytes", "save") == 12 * latent().page_size_bytes
    assert reader.run(TEXT[:200]) == 192
    assert reader.workers[0].computed == replayed().sliding_window + 8 + 1


def test_hit_that_would_be_replayed_in_full_is_not_offered(start):
    rig = start("replayed")
    assert [rig.run(TEXT[:40]), rig.run(TEXT[:40]), rig.count("tokens_matched")] == [0, 0, 0]


@pytest.mark.parametrize("layers", [[ring(), latent()], [replayed(), latent()]], ids=["ring", "replayed"])
def test_failed_load_beside_a_group_that_is_not_stored_is_recomputed(start, faults, layers):
    rig = start(layers, layout="BLHNC")
    rig.run(TEXT[:200])
    faults.lose(3)
    assert rig.run(TEXT[:200]) == 0


def test_kv_computed_after_a_replay_is_kept_from_a_model_without_one(start):
    start([latent(), replayed()]).run(TEXT[:200])
    assert start([latent()]).run(TEXT[:200]) == 0
