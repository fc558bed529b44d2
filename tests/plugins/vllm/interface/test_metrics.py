"""The counts that reach vLLM's Prometheus logger."""

import math

import msgspec
import pytest
from prometheus_client import REGISTRY
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from tests.plugins.vllm.interface.rig import prompt

TEXT = prompt(200)


def publish(rig):
    """Pass the rig's statistics on as the API server would, and return a reader of the samples."""
    logger = PrometheusStatLogger(rig.config)
    for stats in rig.stats:
        logger.record(SchedulerStats(kv_connector_stats=msgspec.msgpack.decode(msgspec.msgpack.encode(stats))), None)
    engine = {"model_name": rig.config.model_config.served_model_name, "engine": "0"}
    return lambda name, **labels: REGISTRY.get_sample_value(f"vllm:kvconnector_{name}", engine | labels)


def test_tokens_are_counted_once_for_a_request_and_bytes_for_every_rank(start, faults):
    rig = start(parallel={"tensor_parallel_size": 2})
    rig.run(TEXT)
    faults.lose(3, shard="2/2")
    rig.run(TEXT)
    sample = publish(rig)
    assert (sample("tokens_asked_total"), sample("tokens_matched_total")) == (384, 192)
    assert sample("tokens_loaded_total", tier="dram") == 48
    assert sample("cut_short_total", operation="load", reason="miss") == 1
    assert sample("bytes_total", operation="load") >= (12 + 3) * 1024
    assert sample("call_seconds_count", operation="load") == 2
    assert (sample("saves_dropped_total"), sample("breaker_open", backend="local")) == (0, 0)


@pytest.mark.parametrize("requests", [1, 3])
def test_counts_are_gathered_once_and_arrive_with_the_last_answer(start, monkeypatch, requests):
    monkeypatch.setattr("kvconnector_vllm.common.metrics._READ_EVERY", math.inf)
    monkeypatch.setenv("KVC_CACHE_OUTPUT", "off")
    start().run(TEXT)
    rig = start()
    names = [rig.add(TEXT, 30) for _ in range(requests)]
    rig.until(lambda: any(rig.generated[name] for name in names))
    assert not rig.stats
    rig.until(lambda: len(rig.ended) == requests)
    assert (rig.count("tokens_loaded"), rig.count("bytes", "load")) == (requests * 192, requests * 12 * 1024)
    assert len(rig.stats) == 1


def test_breaker_that_one_process_opens_shows(start, faults):
    rig = start()
    faults.fail("save")
    for seed in range(8):
        rig.add(prompt(40, seed))
    rig.drain()
    assert publish(rig)("breaker_open", backend="local") == 1


def test_saves_beyond_the_queue_are_dropped_counted_and_unpinned(start, faults):
    rig = start(blocks=1000)
    _, released = faults.hold("save")
    names = [rig.add(prompt(17, seed), 1) for seed in range(300)]
    rig.until(lambda: len(rig.ended) == len(names))
    released.set()
    rig.drain()
    assert 0 < publish(rig)("saves_dropped_total") == 300 - faults.calls["save"]


def test_the_released_names_and_labels_are_kept(start):
    publish(start())
    ours = {name: each for name, each in REGISTRY._names_to_collectors.items() if name.startswith("vllm:kvconnector_")}
    assert {each._name.removeprefix("vllm:kvconnector_"): each._labelnames[2:] for each in ours.values()} == {
        "tokens_asked": (),
        "tokens_matched": (),
        "tokens_declined": (),
        "tokens_loaded": ("tier",),
        "bytes": ("operation",),
        "cut_short": ("operation", "reason"),
        "saves_dropped": (),
        "backend_faults": ("backend", "kind"),
        "call_seconds": ("operation",),
        "breaker_open": ("backend",),
        "audit_blocks": (),
        "audit_mismatches": (),
    }
