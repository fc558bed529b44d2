"""A prefill instance and a decode instance that meet only in the store."""

import threading

import pytest

from tests.plugins.vllm.interface.rig import OURS, prompt

TEXT = prompt(200)
TP2 = {"tensor_parallel_size": 2}


def settings(**values):
    return OURS | {"kv_connector_extra_config": values}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["full", "mamba"])
@pytest.mark.parametrize("marked", [False, True], ids=["by role", "by request"])
def test_prefill_answers_only_once_every_ranks_blocks_can_be_read(start, faults, marked, kind, asynchronous):
    prefill = start(
        kind,
        parallel=TP2,
        chunk=64,
        asynchronous=asynchronous,
        transfer=settings(role="mixed" if marked else "prefill"),
    )
    decode = start(kind, parallel=TP2)
    _, released = faults.hold("save", shard="2/2")
    threading.Timer(0.5, released.set).start()
    name = prefill.add(TEXT, 1, marks={"do_remote_decode": True} if marked else None)
    prefill.until(lambda: name in prefill.ended)
    assert released.is_set()
    assert prefill.ended[name].kv_transfer_params["kvconnector_tokens"] == 192
    assert decode.run(TEXT, 5) == 192


def test_store_is_told_which_saves_a_decode_instance_waits_for(start, faults):
    rig, awaited = start(chunk=64), []
    faults.before["save"] = lambda request: awaited.append(request.awaited)
    rig.run(TEXT, 1, marks={"do_remote_decode": True})
    assert awaited == [True] * 3
    rig.run(prompt(200, seed=1), 1)
    assert awaited[3:] == [False] * 3


@pytest.mark.parametrize("marked", [False, True], ids=["by role", "by request"])
def test_decode_that_is_asked_first_waits_for_the_slowest_rank(start, faults, marked):
    prefill, decode = start(parallel=TP2), start(parallel=TP2, transfer=settings(role="mixed" if marked else "decode"))
    name = decode.add(TEXT, 5, marks={"do_remote_prefill": True} if marked else None)
    _, released = faults.hold("save", shard="2/2")
    first = prefill.add(TEXT, 1)
    prefill.until(lambda: first in prefill.ended)
    faults.calls.clear()
    decode.until(lambda: faults.calls["lookup"] > 8)
    assert not decode.generated[name] and not faults.calls["load"]
    released.set()
    decode.drain()
    assert decode.cached[name] == 192


def test_decode_computes_what_has_not_come_by_the_deadline(start):
    start().run(TEXT[:100])
    assert start(transfer=settings(role="decode", timeout=3)).run(TEXT) == 96


def test_decode_waits_only_for_what_prefill_says_it_stored(start):
    prefill = start(transfer=settings(role="prefill"))
    name = prefill.add(TEXT[:100], 1)
    prefill.drain()
    decode = start(transfer=settings(role="decode", timeout=3600))
    assert decode.run(TEXT, marks=prefill.ended[name].kv_transfer_params) == 96


@pytest.mark.parametrize("marks", ["text", {"do_remote_prefill": True, "kvconnector_tokens": -5}, {"other": [1]}])
def test_odd_marks_from_a_client_do_no_harm(start, marks):
    rig = start()
    rig.scheduler.requests[rig.add(TEXT)].kv_transfer_params = marks
    rig.drain()
    assert rig.run(TEXT) == 192


def test_prefill_answers_even_when_its_save_fails(start, faults):
    faults.fail("save")
    prefill = start(transfer=settings(role="prefill"))
    prefill.run(TEXT, 1)
    assert prefill.count("cut_short", "save") == 1


def test_prefill_saves_again_what_only_its_own_cache_still_holds(start, faults):
    prefill, decode = start(caching=True, transfer=settings(role="prefill")), start(transfer=settings(timeout=3600))
    faults.fail("save")
    name = prefill.add(TEXT, 1)
    prefill.drain()
    faults.before = {}
    assert start(transfer=settings(role="decode", timeout=3600)).run(TEXT[:20], marks=receipt(prefill, name)) == 0
    name = prefill.add(TEXT, 1)
    prefill.drain()
    assert decode.run(TEXT, marks=receipt(prefill, name)) == 192


def receipt(prefill, name):
    return prefill.ended[name].kv_transfer_params
