"""Hits that would take longer to load than to compute. The plugin's measurements read a clock that the tests move."""

import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import kvconnector as kvc
from kvconnector_vllm.scheduler.speeds import LoadSpeeds, PrefillSpeed
from tests.plugins.vllm.interface.rig import OURS, prompt

TEXT = prompt(200)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, sleep=time.sleep)
    clock.monotonic = lambda: clock.now
    for module in ("scheduler.speeds", "worker.side"):
        monkeypatch.setattr(f"kvconnector_vllm.{module}.time", clock)
    return clock


@pytest.fixture
def engine(start, clock, faults, monkeypatch):
    """Starts an engine that has computed and stored TEXT, and takes 0.1 s for each such prompt."""
    monkeypatch.delenv("KVC_DECLINE_SLOW_HITS")

    def engine(*arguments, measured=3, **options):
        def compute():
            if rig.scheduler.running:
                clock.now += 0.1

        start(*arguments, **options | {"transfer": OURS}).run(TEXT, 1)
        rig = start(*arguments, **options)
        rig.workers[0].before_forward = compute
        for seed in range(1, measured + 1):
            rig.run(prompt(200, seed), 1, marks={"kvconnector_tokens": 0})
        return rig

    return engine


def throttle(faults, clock, seconds, shard=""):
    def delay(request):
        if shard in request.layout.shard:
            clock.now += seconds

    faults.before["load"] = delay


def hits(rig, count, **options):
    return [rig.run(TEXT, 1, **options) for _ in range(count)]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_hit_on_a_slow_rank_is_declined_counted_and_not_saved_again(engine, faults, clock, kind, asynchronous):
    rig = engine(kind, parallel={"tensor_parallel_size": 2}, asynchronous=asynchronous)
    throttle(faults, clock, 1, shard="2/2")
    faults.calls.clear()
    assert hits(rig, 5) == [192, 192, 192, 0, 0]
    assert (rig.count("cut_short", "load", "declined"), rig.count("tokens_declined")) == (2, 2 * 192)
    assert rig.count("tokens_matched") == 5 * 192 and not faults.calls["save"]


def test_slow_tier_is_probed_and_used_again_once_it_is_fast(engine, faults, clock):
    rig = engine()
    throttle(faults, clock, 1)
    assert hits(rig, 4)[-1] == 0
    clock.now += 10
    assert hits(rig, 2) == [192, 0]
    throttle(faults, clock, 0.01)
    assert hits(rig, 1) == [0]
    clock.now += 10
    assert hits(rig, 3) == [192] * 3


def test_cold_loads_and_loads_within_the_margin_decline_nothing(engine, faults, clock):
    rig = engine()
    throttle(faults, clock, 5)
    assert hits(rig, 2) == [192] * 2
    throttle(faults, clock, 0.14)
    assert hits(rig, 5) == [192] * 5


@pytest.mark.parametrize("case", ["setting", "decode instance", "prefill not measured"])
def test_slow_hit_is_still_loaded(engine, faults, clock, case):
    extra = {"decline_slow_hits": case != "setting"}
    rig = engine(transfer=OURS | {"kv_connector_extra_config": extra}, measured=0 if "prefill" in case else 3)
    throttle(faults, clock, 1)
    marks = {"do_remote_prefill": True, "kvconnector_tokens": 192} if case == "decode instance" else None
    assert hits(rig, 5, marks=marks) == [192] * 5


def test_loads_that_time_out_count_as_slow(engine, faults, clock, monkeypatch):
    def time_out(*_):
        clock.now += 1
        future = Future()
        future.set_result(kvc.Transfer(0, 0, {}, "timeout"))
        return future

    rig = engine()
    monkeypatch.setattr(rig.workers[0].connector._worker._store, "load_async", time_out)
    assert hits(rig, 4) == [0] * 4
    assert len(rig.completions) == 3 and rig.count("tokens_declined") == 192


def test_head_in_a_fast_tier_is_loaded_and_the_slow_rest_computed(start, engine, faults, clock, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "64MB")
    with monkeypatch.context() as patch:
        patch.setenv("KVC_DRAM_SIZE", "0")
        start().run(TEXT + prompt(200, seed=9), 1)
    rig = engine()
    assert hits(rig, 1) == [192]  # which brings these blocks to DRAM
    for _ in range(3):
        rig.connector._scheduler.jobs.speeds.record("disk", 192, 1)
    assert rig.run(TEXT + prompt(200, seed=9), 1) == rig.count("tokens_declined") == 192


def test_loads_that_are_queued_count_against_a_hit(clock):
    speeds = LoadSpeeds()
    for _ in range(3):
        speeds.record("disk", 4000, 0.4)
    assert not speeds.is_too_slow({"disk": 1000}, {}, lambda: 0.1)
    assert not speeds.is_too_slow({"disk": 1000}, {"dram": 3000}, lambda: 0.1)
    assert speeds.is_too_slow({"disk": 1000}, {"disk": 3000}, lambda: 0.1)
    clock.now += 60
    assert speeds.is_too_slow({"disk": 1000}, {"disk": 3000}, lambda: 0.1), "a load in flight is probe enough"


def test_fixed_cost_declines_short_hits_and_not_long_ones(clock):
    speeds = LoadSpeeds()
    for _ in range(3):
        speeds.record("mooncake", 100, 0.1)
    assert speeds.is_too_slow({"mooncake": 100}, {}, lambda: 0.01)
    assert not speeds.is_too_slow({"mooncake": 10_000}, {}, lambda: 1.0)


def test_prefill_rate_ignores_outliers_and_time_behind_another_step(clock):
    speed = PrefillSpeed(in_flight=2, hidden_size=1000)
    speed.begin_step(1000)
    for seconds in (30, 1, 0.001, 1, 1):
        speed.begin_step(1000)
        clock.now += seconds
        speed.end_step()
    assert speed.seconds(2000) == pytest.approx(2)
    assert speed.work(5500, 6500) == 2000
