"""Seeded schedules of arrivals, aborts, preemptions and slow or failed transfers, on a pool that is too small.

The stand-in workers check every KV that is read and the rig every answer. vLLM itself asserts that no completion
names a freed request.
"""

import random
import time
from collections import Counter

import pytest
from vllm.config import SpeculativeConfig
from vllm.v1.request import RequestStatus

from tests.plugins.vllm.interface.rig import PATIENCE, prompt

SETUPS = {
    "full": {"kind": "full", "blocks": 36},
    "own cache, two ranks": {"kind": "full", "blocks": 36, "caching": True, "parallel": {"tensor_parallel_size": 2}},
    "pipeline": {"kind": "full", "blocks": 36, "parallel": {"pipeline_parallel_size": 2}},
    "sliding": {"kind": "sliding", "blocks": 54, "caching": True},
    "mixed blocks": {"kind": "mixed blocks", "blocks": 48},
    "chunked": {"kind": "chunked", "blocks": 70, "caching": True},
    "replayed": {"kind": "replayed", "blocks": 54, "caching": True},
    "mamba": {"kind": "mamba", "blocks": 40},
}


def speculation():
    return SpeculativeConfig(method="ngram", num_speculative_tokens=2, prompt_lookup_max=3)


def misbehave(faults, chance):
    def fault(request):
        roll = chance.random()
        if roll < 0.05:
            raise RuntimeError("injected")
        if roll < 0.3:
            request.wanted = request.wanted[: 1 + chance.randrange(len(request.wanted))]
        elif roll < 0.6:
            time.sleep(chance.random() / 100)

    faults.before = dict.fromkeys(("lookup", "load", "save"), fault)


def unexercised(rig, requests):
    """Name what a schedule must include, and has not so far."""
    counts = {
        "preemption": sum(request.num_preemptions for request in requests),
        "hit": rig.count("tokens_loaded"),
        "transfer cut short": rig.count("cut_short", "load") + rig.count("cut_short", "save"),
    }
    return [name for name, count in counts.items() if not count]


def play(rig, faults, seed):
    chance, deadline = random.Random(seed), time.monotonic() + PATIENCE
    misbehave(faults, random.Random(f"faults {seed}"))
    texts, names, aborted, waits, requests = [prompt(260, seed + at) for at in range(3)], [], set(), Counter(), []
    admit = rig.connector.update_state_after_alloc

    def counting(request, blocks, external):
        waits[request.request_id] += external > 0
        admit(request, blocks, external)

    rig.connector.update_state_after_alloc = counting
    # Thread timing decides which call gets which fault. Three errors in a row open the circuit breaker, and its pause
    # can outlast any fixed number of requests.
    while len(names) < 40 or unexercised(rig, requests):
        assert time.monotonic() < deadline, f"the schedule never had a {unexercised(rig, requests)}"
        live = [request for request in rig.scheduler.requests.values() if not request.is_finished()]
        if len(live) < 6 and chance.random() < 0.4:
            text = chance.choice(texts)[: chance.choice([1, 16, 33, 100, 100, 129, 200, 200, 256])]
            names.append(rig.add(text + prompt(chance.choice([0, 0, 20]), len(names)), chance.choice([1, 5, 40, 70])))
            requests.append(rig.scheduler.requests[names[-1]])
        loading = [request for request in live if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS]
        if live and chance.random() < 0.02:
            name = chance.choice(loading or live).request_id
            aborted.add(name)
            rig.abort(name)
        if chance.random() < 0.02 and rig.scheduler.running:
            rig.scheduler._preempt_request(rig.scheduler.running.pop(), time.monotonic())
            rig.scheduler.prev_step_scheduled_req_ids.clear()
        rig.step()
    rig.drain()
    assert rig.ended.keys() | aborted == set(names)
    assert Counter(rig.completions) == +waits
    assert not rig.connector._scheduler._tracked
    assert not any(worker.connector._worker._prefixes for worker in rig.workers)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 13))])
def test_every_request_ends_rightly_and_every_block_returns(start, faults, seed, setup, asynchronous):
    play(start(**SETUPS[setup], chunk=96, asynchronous=asynchronous), faults, seed)


def test_hits_resume_after_failed_lookups_have_opened_the_breaker(start, faults):
    rig = start(**SETUPS["mamba"], chunk=96)
    faults.fail("lookup")
    for seed in range(3):
        assert rig.run(prompt(100, seed)) == 0
    assert faults.calls["lookup"] == 3
    rig.ended.clear()
    play(rig, faults, seed=1)


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_rejected_draft_tokens_are_never_saved(start, faults, kind):
    rig, plain = start(kind, blocks=60, chunk=96, speculative_config=speculation()), start(kind)
    for seed in range(100, 110):
        name = rig.add(prompt(30, seed), 70)
        rig.drain()
        assert plain.run(prompt(30, seed) + rig.generated[name]) == 96
    assert 10 * (30 + 70 / 3) < rig.workers[0].computed < 10 * (30 + 69), "some drafts are to be right, and some wrong"


def test_every_request_ends_rightly_with_speculation_too(start, faults):
    play(start("sliding", blocks=60, chunk=96, speculative_config=speculation()), faults, seed=1)
