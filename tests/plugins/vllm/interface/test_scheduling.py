"""What the scheduler is told, and what happens to requests and blocks when the store misbehaves."""

import logging
import threading
import time

import pytest
from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from tests.plugins.vllm.interface.kinds import BLOCK
from tests.plugins.vllm.interface.rig import prompt

TEXT = prompt(200)
TP2 = {"tensor_parallel_size": 2}


def ask(rig, request, local=0):
    """Repeat the scheduler's question until there is an answer."""
    while (reply := rig.connector.get_num_new_matched_tokens(request, local))[0] is None:
        time.sleep(0.001)
    return reply


@pytest.mark.parametrize(("length", "cached"), [(1, 0), (16, 0), (17, 16), (64, 48), (65, 64)])
def test_hit_never_covers_the_whole_prompt(start, length, cached):
    rig = start()
    rig.run(TEXT)
    assert rig.run(TEXT[:length]) == cached


def test_local_hit_is_subtracted_however_often_the_scheduler_asks(start):
    rig = start()
    rig.run(TEXT[:49])
    request = rig.scheduler.requests[rig.add(TEXT)]
    replies = [ask(rig, request, local) for local in (16, 16, 64, 48, 0)]
    assert replies == [(32, True), (32, True), (0, False), (0, False), (48, True)]


@pytest.mark.parametrize("kind", ["full", "sliding", "mamba"])
def test_load_goes_on_from_a_hit_in_the_engines_own_cache(start, kind):
    reader = start(kind, caching=True)
    reader.run(TEXT[:70])
    start(kind).run(TEXT)
    assert reader.run(TEXT) == 192 - 64


def test_head_that_only_the_engines_own_cache_holds_is_saved_again(start, faults):
    rig = start(caching=True)
    faults.fail("save")
    rig.run(TEXT[:70], 1)
    faults.before.clear()
    rig.run(TEXT)
    assert start().run(TEXT) == 192


def test_request_that_wants_prompt_logprobs_loads_nothing_and_still_saves(start):
    rig = start()
    assert [rig.run(TEXT, sampling={"prompt_logprobs": 1}) for _ in range(2)] == [0, 0]
    assert rig.run(TEXT) == 192


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding"])
@pytest.mark.parametrize(("setting", "cached"), [("on", 144), ("off", 32)])
def test_generated_tokens_are_saved_as_the_setting_says(start, monkeypatch, setting, cached, kind, asynchronous):
    monkeypatch.setenv("KVC_CACHE_OUTPUT", setting)
    rig = start(kind, asynchronous=asynchronous)
    first = rig.add(TEXT[:40], 120)
    rig.drain()
    # The last token ends a block, and has no KV.
    assert rig.run(TEXT[:40] + rig.generated[first] + TEXT[:9]) == cached


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_long_output_is_saved_in_batches_and_all_of_it_in_the_end(start, faults, monkeypatch, kind):
    monkeypatch.setattr("kvconnector_vllm.scheduler.jobs._OUTPUT_SHARE", 2)
    rig = start(kind)
    probe = rig.add(TEXT, 250, cache_salt="probe")
    rig.drain()
    output = rig.generated[probe]
    stop = max(at for at, token in enumerate(output[:-5]) if token not in output[:at])
    faults.calls.clear()
    first = rig.add(TEXT, 250, sampling={"stop_token_ids": [output[stop]]})
    rig.drain()
    assert kind == "sliding" or faults.calls["save"] <= 4
    assert rig.run(TEXT + rig.generated[first] + TEXT[:9]) == (200 + stop) // BLOCK * BLOCK


def test_abort_saves_the_generated_tokens_that_were_still_waiting(start, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.scheduler.jobs._OUTPUT_SHARE", 1)
    rig = start()
    name = rig.add(TEXT, 200)
    rig.until(lambda: len(rig.generated[name]) == 60)
    rig.abort(name)
    rig.drain()
    assert rig.run(TEXT + rig.generated[name]) == 256


def test_failure_policy_becomes_recompute_and_the_log_says_so_once(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    assert start(parallel=TP2).scheduler.recompute_kv_load_failures
    assert caplog.text.count("set kv_load_failure_policy to 'recompute'") == 1


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(("kind", "kept"), [("full", 48), ("sliding", 0), ("mamba", 0)])
def test_load_that_stops_short_on_one_rank_is_recomputed_and_tried_once(start, faults, kind, kept, asynchronous):
    start(kind, parallel=TP2).run(TEXT)
    rig = start(kind, parallel=TP2, asynchronous=asynchronous, caching=True)
    faults.lose(3, shard="2/2")
    assert rig.run(TEXT) == rig.count("tokens_loaded") == kept
    assert rig.count("tokens_matched") == 192
    assert rig.completions == ["request-0"]
    assert rig.workers[0].computed == 200 - kept + 1


def test_damaged_block_is_replaced_by_the_request_that_met_it(start, faults):
    def damage(request):
        gather = request.gather
        request.gather = lambda places, addresses: [crc ^ (at == 5) for at, crc in enumerate(gather(places, addresses))]

    rig = start()
    faults.before["save"] = damage
    rig.run(TEXT)
    faults.before.clear()
    assert [rig.run(TEXT), rig.run(TEXT)] == [5 * BLOCK, 192]
    assert rig.count("cut_short", "load", "corrupt") == 1


@pytest.mark.parametrize("verb", ["lookup", "load", "save"])
def test_error_in_the_store_loses_no_block_and_later_calls_work(start, faults, verb):
    rig = start()
    rig.run(TEXT[:100])
    faults.fail(verb)
    rig.run(TEXT)
    assert rig.count("backend_faults", "local") >= 1
    faults.before.clear()
    for seed in range(1, 21):
        assert [rig.run(prompt(40, seed)) for _ in range(2)] == [0, 32]


def test_load_that_never_returns_ends_at_the_deadline_and_cannot_write_later(start, faults, monkeypatch):
    start().run(TEXT)
    monkeypatch.setenv("KVC_TIMEOUT", "3")
    rig = start(blocks=40)
    reached, released = faults.hold("load")
    assert rig.run(TEXT) == 0
    assert reached.is_set() and rig.count("cut_short", "load", "timeout") == 1
    other = rig.add(prompt(400, seed=1), 60)
    rig.until(lambda: rig.generated[other])
    released.set()
    rig.drain()


def test_scheduler_pass_never_waits_for_a_stalled_store(start, faults, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.scheduler.finder._LOCAL_WAIT_SECONDS", 0)  # as for any remote backend
    rig = start()
    running = rig.add(TEXT, 20)
    rig.until(lambda: rig.generated[running])
    _, released = faults.hold("lookup")
    queued = [rig.add(prompt(40, seed)) for seed in range(1, 201)]
    engine_thread, waits, wait = threading.current_thread(), [], threading.Event.wait
    sleep = time.sleep

    def noting(event, timeout=None):
        if threading.current_thread() is engine_thread and timeout is not None:
            waits.append(timeout)
        return wait(event, timeout)

    def sleeping(seconds):
        (waits.append if threading.current_thread() is engine_thread else sleep)(seconds)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Event, "wait", noting)
        patch.setattr(time, "sleep", sleeping)
        rig.until(lambda: running in rig.ended)
    assert not waits and not rig.ended.keys() & queued
    released.set()
    rig.drain()
    assert len(rig.ended) == 201


def test_pass_shares_one_short_wait_among_all_lookups_of_the_embedded_store(start, faults, monkeypatch):
    rig, waits = start(), []
    faults.hold("lookup")
    monkeypatch.setattr(
        "kvconnector_vllm.scheduler.lookup.wait", lambda _, seconds: (waits.append(seconds), time.sleep(seconds))
    )
    for seed in range(50):
        rig.add(prompt(40, seed))
    rig.step()
    assert 0 < sum(waits) <= 0.002


def test_queued_hit_is_prefetched_until_its_request_ends(start, faults, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.scheduler.waiting._AT_RISK_SECONDS", 0)
    start().run(prompt(100, seed=1))
    rig, hints, released = start(), [], threading.Event()
    faults.holds.append(released)
    faults.before["prefetch"] = lambda request: (hints.append(request), released.wait())
    rig.scheduler.max_num_active_reqs = 0
    rig.add(TEXT)
    queued = rig.add(prompt(100, seed=1))
    rig.until(lambda: hints)
    assert hints[0].token_ids == tuple(prompt(100, seed=1)[:96]) and hints[0].remaining
    rig.abort(queued)
    assert not hints[0].remaining


@pytest.mark.parametrize("tier", ["dram", "disk"])
def test_only_a_waiting_hit_that_can_move_is_prefetched_at_once(start, monkeypatch, tier):
    monkeypatch.setattr("kvconnector_vllm.scheduler.waiting._AT_RISK_SECONDS", 600)
    if tier == "disk":
        monkeypatch.setenv("KVC_DRAM_SIZE", "0")
        monkeypatch.setenv("KVC_DISK_SIZE", "64MB")
    rig, prefetched = start(), []
    side = rig.connector._scheduler
    prefetch = side.store.connector.prefetch
    monkeypatch.setattr(side.store.connector, "prefetch", lambda prefix: prefetched.append(prefix) or prefetch(prefix))
    assert [rig.run(TEXT), rig.run(TEXT)] == [0, 192] and not prefetched
    rig.scheduler.max_num_active_reqs = 0
    waiting = [side._tracked[rig.add(text)] for text in (prompt(100, seed=1), TEXT)]
    rig.until(lambda: all(each.lookup and each.lookup.found is not None for each in waiting))
    assert [prefix.token_ids for prefix in prefetched] == ([tuple(TEXT[:192])] if tier == "disk" else [])


def test_request_that_was_looked_up_far_back_in_the_queue_is_looked_up_again(start, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.scheduler.lookup._FRESH_SECONDS", 0)
    rig = start()
    rig.scheduler.max_num_active_reqs = 0
    waiting = rig.connector._scheduler._tracked[name := rig.add(TEXT)]
    rig.until(lambda: waiting.lookup and waiting.lookup.found == 0)
    start().run(TEXT)
    rig.scheduler.max_num_active_reqs = 8
    rig.drain()
    assert rig.cached[name] == 192


def test_workers_are_sent_each_block_of_a_prefix_once(start):
    rig, steps = start(chunk=64, parallel={"pipeline_parallel_size": 2}), []
    plan = rig.connector.build_connector_meta
    rig.connector.build_connector_meta = lambda output: steps.append(plan(output)) or steps[-1]
    name = rig.add(TEXT, 100)
    rig.until(lambda: len(rig.generated[name]) >= 30)
    assert rig.core.reset_prefix_cache(reset_running_requests=True)  # preempts
    rig.drain()
    sent = [key for step in steps for _, tail in step.tails.values() for key in tail.keys]
    assert len(sent) == len(set(sent)) == 299 // BLOCK
    assert rig.run(TEXT + rig.generated[name]) == 288


def test_request_that_waited_in_the_queue_finds_what_was_saved_meanwhile(start):
    rig = start(blocks=40)
    hog = rig.add(prompt(480, seed=1), 30)
    rig.until(lambda: rig.generated[hog])
    waiting = rig.add(TEXT)
    assert ask(rig, rig.scheduler.requests[waiting]) == (0, False)
    start().run(TEXT)
    time.sleep(0.3)  # an answer younger than this is not asked for again
    rig.step()
    while ask(rig, rig.scheduler.requests[waiting]) != (192, True):
        time.sleep(0.001)
    rig.drain()
    assert rig.cached[waiting] == 192


@pytest.mark.parametrize("asynchronous", [False, True])
def test_abort_during_a_load_keeps_its_blocks_until_it_ends(start, faults, asynchronous):
    rig = start(asynchronous=asynchronous)
    rig.run(TEXT)
    reached, released = faults.hold("load")
    name = rig.add(TEXT)
    rig.until(reached.is_set)
    rig.abort(name)
    rig.step()
    assert rig.free == 127 - 12
    released.set()
    rig.drain()
    assert rig.completions == [name]


@pytest.mark.parametrize("kind", ["full", "sliding", "mamba"])
def test_abort_during_a_save_leaves_the_right_bytes_in_the_store(start, faults, kind):
    rig = start(kind, blocks=80)
    reached, released = faults.hold("save")
    name = rig.add(TEXT, 50)
    rig.until(lambda: reached.is_set() and rig.generated[name])
    rig.abort(name)
    others = [rig.add(prompt(10, seed)) for seed in range(1, 90)]  # these pass through every free block
    rig.until(lambda: rig.ended.keys() >= set(others))
    assert rig.free < 79
    released.set()
    rig.drain()
    assert not rig.completions
    assert start(kind).run(TEXT) == 192


def test_preempted_request_resumes_from_its_own_late_save_and_every_block_returns(start, faults):
    rig = start()
    reached, released = faults.hold("save")
    name = rig.add(TEXT, 30)
    rig.until(lambda: reached.is_set() and rig.generated[name])
    for _ in range(2):
        assert rig.core.reset_prefix_cache(reset_running_requests=True)  # preempts
        count = len(rig.generated[name])
        rig.until(lambda count=count: len(rig.generated[name]) > count)
    released.set()
    rig.workers[0].connector._worker.settle()  # without taking steps, in which the request could end
    rig.until(lambda: not rig.connector.has_pending_push_work())
    assert rig.core.reset_prefix_cache(reset_running_requests=True)
    rig.drain()
    assert rig.completions == [name] and rig.count("tokens_loaded") >= 192


def test_running_request_waits_for_a_save_to_free_blocks_instead_of_being_preempted(start, faults, monkeypatch):
    monkeypatch.setattr(
        "kvconnector_vllm.scheduler.retained_blocks._SOON", 600
    )  # however slow the steps, the save counts as recent
    rig = start(blocks=34)
    _, released = faults.hold("save")
    rig.add(prompt(400, seed=1), 1)
    name = rig.add(TEXT[:100], 100)
    rig.until(lambda: rig.free == 0 and len(rig.generated[name]) >= 29)
    for _ in range(5):
        rig.step()
    assert rig.scheduler.requests[name].num_preemptions == 0
    released.set()
    rig.drain()


def test_stalled_store_gets_no_more_than_about_half_of_the_pool(start, faults):
    rig = start(blocks=40)
    _, released = faults.hold("save")
    for seed in range(30):
        name = rig.add(prompt(70, seed))
        rig.until(lambda name=name: name in rig.ended)
    assert rig.free == 39 - 6 * 4
    released.set()
    rig.drain()
    assert rig.count("saves_dropped") == 24


def test_request_that_was_never_scheduled_ends_without_delay(start):
    rig = start()
    stranger = Request("stranger", TEXT, SamplingParams(), None)
    stranger.status = RequestStatus.FINISHED_ABORTED
    assert rig.connector.request_finished_all_groups(stranger, ([],)) == (False, None)
    rig.abort(rig.add(TEXT))
    assert not rig.scheduler.requests


def test_lookups_that_no_load_follows_hold_nothing(start):
    rig = start()
    rig.run(TEXT)
    for _ in range(1000):
        name = rig.add(TEXT[:40])
        assert ask(rig, rig.scheduler.requests[name]) == (32, True)
        rig.abort(name)
    rig.drain()
    assert [rig.run(prompt(40, seed=1)) for _ in range(2)] == [0, 32]


def test_slow_rank_holds_up_its_own_request_and_no_other(start, faults):
    rig = start(parallel=TP2)
    rig.run(TEXT)
    reached, released = faults.hold("load", shard="2/2")
    slow = rig.add(TEXT)
    rig.until(reached.is_set)
    other = rig.add(prompt(50, seed=1), 20)
    rig.until(lambda: other in rig.ended)
    assert not rig.generated[slow]
    released.set()
    rig.drain()
    assert rig.cached[slow] == 192


@pytest.mark.parametrize("asynchronous", [False, True])
def test_nothing_is_saved_from_a_forward_pass_that_failed(start, asynchronous):
    def interrupt():
        if rig.scheduler.running:
            raise KeyboardInterrupt

    rig = start(asynchronous=asynchronous)
    rig.workers[0].before_forward = interrupt
    name = rig.add(TEXT)
    with pytest.raises(KeyboardInterrupt):
        rig.drain()
    rig.abort(name)
    rig.until(lambda: not rig.connector.has_pending_push_work())
    rig.close()
    assert start().run(TEXT) == 0


def test_shutdown_does_not_wait_out_the_timeout_of_a_stalled_store(start, faults, monkeypatch):
    monkeypatch.setenv("KVC_TIMEOUT", "10000")
    rig = start()
    reached, _ = faults.hold("save")
    rig.add(TEXT)
    rig.until(reached.is_set)
    (closing := threading.Thread(target=rig.close)).start()
    closing.join(60)
    assert not closing.is_alive()


def test_engine_that_only_consumes_saves_nothing(start):
    consumer = start(transfer={"kv_connector": "kvconnector", "kv_role": "kv_consumer"})
    assert [consumer.run(TEXT), start().run(TEXT), consumer.run(TEXT)] == [0, 0, 192]


def test_queued_hit_in_a_shared_tier_is_loaded_from_dram(start, monkeypatch, tmp_path):
    monkeypatch.setenv("KVC_FILES_DIR", str(tmp_path / "shared"))
    monkeypatch.setenv("KVC_BACKEND", "files")
    start().run(TEXT)
    monkeypatch.setenv("KVC_BACKEND", "local,files")
    rig = start()
    side, most = rig.connector._scheduler, rig.scheduler.max_num_active_reqs
    rig.scheduler.max_num_active_reqs = 0
    tracked = side._tracked[rig.add(TEXT)]
    rig.until(lambda: tracked.prefetch)
    rig.until(lambda: side.store.connector.locate_async(tracked.prefix()).result().by_tier.keys() == {"dram"})
    assert tracked.lookup.by_tier(0, 192) == {"files": 192}
    monkeypatch.setattr("kvconnector_vllm.scheduler.lookup._FRESH_SECONDS", 0)
    rig.scheduler.max_num_active_reqs = most
    rig.until(lambda: tracked.offered)
    assert tracked.offered_by_tier == {"dram": 192}
