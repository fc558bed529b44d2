"""What a request finds missing from the store, it stores: after a failed save, and after `clear`."""

import pytest

from tests.plugins.vllm.interface.kinds import latent
from tests.plugins.vllm.interface.rig import prompt

TEXT = prompt(200)
TP2 = {"tensor_parallel_size": 2}


def fail_once(faults, shard):
    def lose_the_tail(request):
        if shard in request.layout.shard:
            del faults.before["save"]
            request.wanted = request.wanted[:5]

    faults.before["save"] = lose_the_tail


@pytest.mark.parametrize("cache_output", ["on", "off"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_blocks_that_one_rank_failed_to_save_are_saved_again(start, faults, monkeypatch, asynchronous, cache_output):
    monkeypatch.setenv("KVC_CACHE_OUTPUT", cache_output)
    rig = start(parallel=TP2, asynchronous=asynchronous)
    fail_once(faults, "2/2")
    name = rig.add(TEXT, 40)
    rig.until(lambda: rig.generated[name])
    for worker in rig.workers:
        worker.connector._worker.settle()
    rig.drain()
    assert "save" not in faults.before
    assert start(parallel=TP2).run(TEXT) == 192


def test_store_that_keeps_failing_is_sent_the_prompt_only_a_few_times(start, faults):
    rig, steps = start(), []
    plan = rig.connector.build_connector_meta
    rig.connector.build_connector_meta = lambda output: steps.append(plan(output)) or steps[-1]
    faults.fail("save")
    name = rig.add(TEXT, 250)
    while name not in rig.ended:
        rig.step()
        rig.workers[0].connector._worker.settle()
    rig.drain()
    starts = [job.start for step in steps for job in step.saves]
    assert starts.count(0) == 4 < len(starts)  # at first, with the next two saves, and at the end


def test_rank_that_leaves_the_save_to_another_has_not_failed(start, faults):
    rig = start([latent()] * 2, parallel=TP2)
    rig.run(TEXT, 7)
    assert faults.calls["save"] == 1


def test_prefill_response_counts_only_what_was_stored(start, faults):
    rig = start(parallel=TP2)
    fail_once(faults, "2/2")
    name = rig.add(TEXT, 1, marks={"do_remote_decode": True})
    rig.drain()
    assert rig.ended[name].kv_transfer_params["kvconnector_tokens"] == start(parallel=TP2).run(TEXT) == 80


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding", "mamba", "chunked"])
def test_prompt_that_vllm_still_holds_is_stored_again_after_clear(start, faults, kind, asynchronous):
    rig = start(kind, caching=True, asynchronous=asynchronous)
    rig.run(TEXT)
    faults.calls.clear()
    rig.run(TEXT)
    assert faults.calls["lookup"] and not faults.calls["save"]
    assert rig.connector._scheduler.store.connector.clear()
    assert rig.run(TEXT) == 0 and rig.workers[0].computed == 200 + 8 + 8 + 3
    assert start(kind).run(TEXT) == 192


def test_request_ends_without_waiting_to_learn_that_its_prompt_is_gone(start, faults):
    rig = start(caching=True, blocks=60)
    rig.run(TEXT)
    assert rig.connector._scheduler.store.connector.clear()
    _, released = faults.hold("lookup")
    name = rig.add(TEXT, 1)
    rig.until(lambda: name in rig.ended)
    others = [rig.add(prompt(10, seed)) for seed in range(1, 70)]  # these pass through every free block
    rig.until(lambda: rig.ended.keys() >= set(others))
    released.set()
    rig.drain()
    assert not rig.workers[0].connector._worker._prefixes
    assert start().run(TEXT) == 192


def test_save_that_awaits_its_lookup_is_given_up_when_the_engine_sleeps(start, faults):
    rig = start(caching=True)
    rig.run(TEXT)
    assert rig.connector._scheduler.store.connector.clear()
    _, released = faults.hold("lookup")
    name = rig.add(TEXT, 1)
    rig.until(lambda: name in rig.ended)
    rig.core.sleep()
    rig.core.resume_scheduler()
    released.set()
    rig.drain()
    assert start().run(TEXT) == 0
