"""The store fails in the middle of a batch. The pool is small, so most of the batch has yet to load by then."""

from contextlib import ExitStack

import pytest

from tests.plugins.mooncake.support import kill, paused
from tests.plugins.vllm.engine.process import TINY, Engine, assert_same, cached, prompt
from tests.support import eventually

PROMPTS = [prompt(300, seed) for seed in range(8)]
SMALL = TINY | {"num_gpu_blocks_override": 24}


@pytest.fixture(scope="module")
def expected(llama):
    with Engine(llama, **TINY, kv_transfer_config=None) as engine:
        return engine.generate(PROMPTS)


def batch_with(engine, fault, expected):
    """Store the prompts, run them again with `fault` after the first answer, and check every answer."""
    engine.generate(PROMPTS)
    engine.begin(PROMPTS)
    fault()
    answers = engine.finish()
    assert_same(answers, expected)
    assert max(cached(answers)) == 288 > min(cached(answers))


def hits_return(engine, expected):
    def hit():
        answers = engine.generate(PROMPTS[-1:])
        assert_same(answers, expected[-1:])
        return cached(answers) == [288]

    eventually(hit, 240)


def test_mooncake_paused_and_then_killed_costs_only_recomputation(llama, expected, cluster, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "mooncake")
    monkeypatch.setenv("KVC_TIMEOUT", "5")
    with Engine(llama, **SMALL) as engine:
        with ExitStack() as outage:
            batch_with(engine, lambda: outage.enter_context(paused(cluster.holder.pid)), expected)
        assert engine.metric("cut_short_total", operation="load") > 0
        hits_return(engine, expected)
        batch_with(engine, lambda: (kill(cluster.master), kill(cluster.holder)), expected)
        cluster.restart_master()
        cluster.restart_holder()
        hits_return(engine, expected)


def test_corrupted_memory_is_noticed_recomputed_and_replaced(llama, expected, store, monkeypatch):
    def scribble():
        (arena,) = store["dram"].rglob("arena*")
        with arena.open("r+b") as file:
            for offset in range(1000, arena.stat().st_size, 150_000):
                file.seek(offset)
                file.write(b"\xff" * 64)

    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    with Engine(llama, **SMALL) as engine:
        batch_with(engine, scribble, expected)
        assert engine.metric("cut_short_total", operation="load", reason="corrupt") > 0
        hits_return(engine, expected)
