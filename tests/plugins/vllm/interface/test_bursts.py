"""Requests that arrive together and need the same stored blocks."""

import time

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvconnector.local.backend import LocalBackend
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import prompt

SYSTEM = prompt(192)
TP2 = {"tensor_parallel_size": 2}


def burst(rig, faults, texts, fields=None):
    """Add requests and run until each has begun a load or waits for another's, all of which are held until then.

    Returns the requests' names, the names of those that load, and the event that lets the loads go on.
    """
    _, released = faults.hold("load")
    names = [rig.add(text, **more) for text, more in zip(texts, fields or [{}] * len(texts), strict=True)]
    states = [rig.connector._scheduler._tracked[name] for name in names]
    rig.until(lambda: all(is_loading(state) or state.leader for state in states))
    return names, [state.request.request_id for state in states if is_loading(state)], released


def is_loading(state):
    return state.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def questions(count):
    return [SYSTEM + prompt(10, seed) for seed in range(1, count + 1)]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding", "mamba", "mixed blocks"])
def test_one_request_loads_and_the_others_share_its_blocks(start, faults, kind, asynchronous):
    start(kind, parallel=TP2).run([*SYSTEM, 5])
    rig = start(kind, parallel=TP2, caching=True, asynchronous=asynchronous, blocks=256)
    _, loading, released = burst(rig, faults, questions(4))
    released.set()
    rig.drain()
    assert rig.completions == loading and rig.count("tokens_loaded") == 192
    assert rig.workers[0].computed == 4 * (10 + 1)


def test_request_that_shares_a_part_loads_only_the_rest(start, faults):
    texts = [SYSTEM + prompt(65, seed) for seed in (1, 2, 3)]
    writer = start()
    for text in texts:
        writer.run(text)
    rig = start(caching=True)
    names, _, released = burst(rig, faults, texts)
    released.set()
    rig.drain()
    assert sorted(rig.cached[name] for name in names) == [64, 64, 256]


@pytest.mark.parametrize(
    ("kind", "caching", "shared", "length"),
    [("full", False, 192, 193), ("full", True, 48, 100), ("full", True, 64, 400), ("sliding", True, 192, 260)],
    ids=["prefix caching off", "few tokens", "small share", "no window at the fork"],
)
def test_nobody_waits_for_a_load_that_would_spare_it_little(start, faults, kind, caching, shared, length):
    texts, writer = [SYSTEM[:shared] + prompt(length - shared, seed) for seed in (1, 2)], start(kind)
    for text in texts:
        writer.run(text)
    rig = start(kind, caching=caching)
    names, loading, released = burst(rig, faults, texts)
    assert loading == names
    released.set()
    rig.drain()


@pytest.mark.parametrize("differs", ["salt", "adapter", "content that vLLM's hash leaves out"])
def test_nobody_waits_for_the_same_tokens_with_other_content(start, faults, tmp_path, differs):
    def fields(number):
        if differs == "salt":
            return {"cache_salt": str(number)}
        if differs == "adapter":
            return {"lora_request": LoRARequest(str(number), number, models.adapter(tmp_path / str(number), number))}
        return {"prompt_embeds": torch.ones(193, 4), "prompt_is_token_ids": [number == 1] + [True] * 192}

    texts, both = [[*SYSTEM, 5]] * 2, [fields(1), fields(2)]
    writer, rig = (start(caching=caching, lora_config=LoRAConfig(max_loras=2)) for caching in (False, True))
    for text, more in zip(texts, both, strict=True):
        writer.run(text, **more)
    names, loading, _ = burst(rig, faults, texts, both)
    assert loading == names


def test_another_request_takes_over_from_an_aborted_one(start, faults):
    start().run([*SYSTEM, 5])
    rig = start(caching=True)
    names, (leader,), released = burst(rig, faults, questions(4))
    rig.abort(leader)
    states = [rig.connector._scheduler._tracked[name] for name in names if name != leader]
    rig.until(lambda: any(map(is_loading, states)))
    released.set()
    rig.drain()
    assert len(rig.ended) == 3 and len(rig.completions) == 2


def test_others_go_on_when_the_one_that_loaded_is_preempted(start, faults):
    start().run([*SYSTEM, 5])
    rig = start(caching=True)
    _, (leader,), released = burst(rig, faults, questions(3))
    rig.scheduler.max_num_active_reqs = 1
    released.set()
    rig.until(lambda: rig.scheduler.running)
    assert rig.scheduler.running[0].request_id == leader
    rig.scheduler._preempt_request(rig.scheduler.running.pop(), time.monotonic())
    rig.scheduler.prev_step_scheduled_req_ids.clear()
    rig.drain()
    assert len(rig.ended) == 3 and rig.completions == [leader]


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_everyone_is_answered_when_the_load_fails_on_one_rank(start, faults, monkeypatch, kind):
    def lossy(backend, request):
        if "2/2" in request.layout.shard:
            request.wanted = [place for place in request.wanted if place != 11]
        load(backend, request)

    load = LocalBackend.load
    monkeypatch.setattr(LocalBackend, "load", lossy)
    start(kind, parallel=TP2).run([*SYSTEM, 5])
    rig = start(kind, parallel=TP2, caching=True, blocks=256)
    _, _, released = burst(rig, faults, questions(4))
    released.set()
    rig.drain()
    assert len(rig.ended) == 4 and rig.count("cut_short", "load", "miss") >= 1


def test_wait_for_a_load_that_hangs_ends_after_the_timeout(start, faults):
    start().run([*SYSTEM, 5])
    rig = start(caching=True)
    rig.connector._scheduler._loads._timeout = 0.05
    _, released = faults.hold("load")
    states = [rig.connector._scheduler._tracked[rig.add(text)] for text in questions(3)]
    rig.until(lambda: all(map(is_loading, states)))
    released.set()
    rig.drain()
