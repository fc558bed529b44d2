"""The counts that reach vLLM's Prometheus logger."""

import gc
import math
import re
import shutil
import threading
from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client import REGISTRY, Gauge
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from kvconnector_vllm.connector import KVConnectorPlugin
from kvconnector_vllm.scheduler.hit_sources import hit_sources
from kvconnector_vllm.scheduler.speeds import PrefillSpeed
from tests.plugins.vllm.interface.rig import OURS, prompt
from tests.support import ROOT, Engine, chain, eventually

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
    assert sample("tokens_saved_total", tier="dram") == 2 * 192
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


def gauge(worker, name, *labels):
    """A gauge of the worker's connector that has samples only with a GPU."""
    registry, name = worker.connector._worker._store.metrics, f"kvconnector_{name}"
    return registry._names_to_collectors.get(name) or Gauge(name, name, labels, registry=registry)


def test_each_rank_shows_its_gpu_path_and_registered_bytes(start):
    rig = start(parallel={"tensor_parallel_size": 2})
    for seed, paths in enumerate((["direct", "direct"], ["direct", "ring"])):
        for worker, used in zip(rig.workers, paths, strict=True):
            for path in ("direct", "ring"):
                gauge(worker, "gpu_path", "device", "path").labels("cuda:0", path).set(path == used)
            gauge(worker, "gpu_registered_bytes", "device").labels("cuda:0").set(4096 * (used == "direct"))
        rig.run(prompt(40, seed))
    sample, ranks = publish(rig), [{"device": "cuda:0", "rank": rank} for rank in "01"]
    assert [[sample("gpu_path", path=path, **rank) for path in ("direct", "ring")] for rank in ranks] == [
        [1, 0],
        [0, 1],
    ]
    assert [sample("gpu_registered_bytes", **rank) for rank in ranks] == [4096, 0]


@pytest.mark.parametrize(("dram", "source"), [("64MB", CacheHitSource.HOST), ("0", CacheHitSource.DISK)])
def test_vllms_own_metrics_name_the_tier_of_a_hit(start, monkeypatch, dram, source):
    monkeypatch.setenv("KVC_DRAM_SIZE", dram)
    monkeypatch.setenv("KVC_DISK_SIZE", "64MB")
    rig = start()
    assert [rig.run(TEXT), rig.run(TEXT)] == [0, 192]
    assert rig.hit_sources == {source: 192}


def test_sources_add_up_to_what_vllm_took_of_a_hit():
    by_tier = {"dram": 32, "disk": 32, "mooncake": 32}
    assert hit_sources(by_tier, 96) == {"host": 32, "disk": 32, "external_unspecified": 32}
    assert hit_sources(by_tier, 48) == {"host": 32, "disk": 16}
    assert hit_sources({}, 16) == {"external_unspecified": 16}


def test_saves_beyond_the_queue_are_dropped_counted_and_unpinned(start, faults):
    rig = start(blocks=1000)
    _, released = faults.hold("save")
    names = [rig.add(prompt(17, seed), 1) for seed in range(300)]
    rig.until(lambda: len(rig.ended) == len(names))
    released.set()
    rig.drain()
    assert 0 < publish(rig)("saves_dropped_total") == 300 - faults.calls["save"]


def test_a_ranks_backlog_is_shown(start, monkeypatch, tmp_path):
    monkeypatch.setattr("kvconnector.dispatch.feed._DELAY", 1000)
    monkeypatch.setattr("kvconnector.dispatch.feed._OUTPUT_DELAY", 1000)
    monkeypatch.setenv("KVC_BACKEND", "local,files")
    monkeypatch.setenv("KVC_FILES_DIR", str(tmp_path / "shared"))
    (rig := start()).run(TEXT)
    read = publish(rig)
    assert read("backlog_bytes", backend="files", rank="0") == read("bytes_total", operation="save") > 0
    assert read("backlog_dropped_bytes_total", backend="files") == 0


def store_reader(rig):
    def read(name, **labels):
        model = {"model_name": rig.config.model_config.served_model_name}
        return REGISTRY.get_sample_value(f"vllm:kvconnector_{name}", model | {"tier": "dram"} | labels)

    return read


def test_an_idle_engine_shows_what_others_do_to_its_store(start, monkeypatch, store):
    monkeypatch.setattr("kvconnector_vllm.common.store_metrics._READ_EVERY", 0.05)
    settings = {"dram_dir": str(store["dram"] / "chosen"), "dram_size": "1MiB"}
    rig = start(parallel={"tensor_parallel_size": 2}, transfer=OURS | {"kv_connector_extra_config": settings})
    logger, read = PrometheusStatLogger(rig.config), store_reader(rig)
    eventually(lambda: read("capacity_bytes") == 1 << 20)
    with (engine := Engine()).connect(**settings, eviction="lru") as other:
        for name in range(3):
            engine.save(other, chain(32, name))
    eventually(lambda: read("evicted_age_seconds_count") == 32)
    assert (read("used_bytes"), read("evicted_blocks_total"), read("evicted_bytes_total")) == (1 << 20, 32, 1 << 19)
    assert read("evicted_age_seconds_bucket", le="600.0") == 32
    rig.close()
    shutil.rmtree(settings["dram_dir"])
    eventually(lambda: math.isnan(read("used_bytes")))
    with engine.connect(**settings, eviction="lru") as other:
        engine.save(other, chain(64))
        engine.save(other, chain(5, 1))
    eventually(lambda: read("evicted_blocks_total") == 37 and read("used_bytes") == 1 << 20)
    del logger
    eventually(lambda: gc.collect() >= 0 and "kvconnector-metrics" not in [each.name for each in threading.enumerate()])


def test_only_the_first_of_several_api_servers_counts_the_stores(start):
    rig = start()
    rig.config.parallel_config._api_process_rank = 1
    publish(rig)
    assert "vllm:kvconnector_evicted_blocks" not in REGISTRY._names_to_collectors
    assert "vllm:kvconnector_tokens_asked" in REGISTRY._names_to_collectors


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("kvconnector_vllm.scheduler.speeds.time", clock)
    return clock


def time_steps(speed, clock, tokens):
    """Time three steps of an engine that takes 20 ms for a step, and 0.1 ms more for each token."""
    for _ in range(3):
        speed.begin_step(tokens)
        clock.now += 0.02 + tokens / 10_000
        speed.end_step()


def test_saved_prefill_time_is_not_scaled_up_from_small_steps(clock):
    speed = PrefillSpeed(in_flight=1, hidden_size=4096)
    assert speed.least_seconds(32768, chunk=2048) == 0
    time_steps(speed, clock, 10)
    assert speed.least_seconds(32768, chunk=2048) == pytest.approx(0.021)
    time_steps(speed, clock, 2048)
    assert speed.least_seconds(32768, chunk=2048) == pytest.approx(16 * 0.2248)
    assert 0.01 < speed.least_seconds(100, chunk=2048) < 0.03


def test_prefill_time_is_saved_once_for_the_tokens_that_every_rank_loaded(start, faults, clock):
    start(parallel={"tensor_parallel_size": 2}).run(TEXT)
    rig = start(parallel={"tensor_parallel_size": 2})
    time_steps(rig.connector._scheduler._prefill, clock, 256)
    faults.lose(3, shard="2/2")
    rig.run(TEXT)
    assert publish(rig)("prefill_saved_seconds_total") == pytest.approx(48 / 256 * 0.0456)


def test_the_released_names_and_labels_are_kept(start):
    publish(start())
    ours = {name: each for name, each in REGISTRY._names_to_collectors.items() if name.startswith("vllm:kvconnector_")}
    labels = {each._name.removeprefix("vllm:kvconnector_"): each._labelnames for each in ours.values()}
    assert {name: own[1:] for name, own in labels.items() if "engine" not in own} == {
        "store_info": ("tier", "store"),
        "used_bytes": ("tier",),
        "capacity_bytes": ("tier",),
        "evicted_blocks": ("tier",),
        "evicted_bytes": ("tier",),
        "evicted_age_seconds": ("tier",),
    }
    page = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in labels if not re.search(f"`{name}(_total)?`", page)] == []
    assert {name: own[2:] for name, own in labels.items() if "engine" in own} == {
        "tokens_asked": (),
        "tokens_matched": (),
        "tokens_declined": (),
        "tokens_loaded": ("tier",),
        "tokens_saved": ("tier",),
        "prefill_saved_seconds": (),
        "bytes": ("operation",),
        "cut_short": ("operation", "reason"),
        "saves_dropped": (),
        "backend_faults": ("backend", "kind"),
        "call_seconds": ("operation",),
        "breaker_open": ("backend",),
        "gpu_path": ("device", "path", "rank"),
        "gpu_registered_bytes": ("device", "rank"),
        "backlog_bytes": ("backend", "rank"),
        "backlog_dropped_bytes": ("backend",),
        "audit_blocks": (),
        "audit_mismatches": (),
    }


def test_the_log_line_gives_bytes_by_direction_and_takes_no_miss_for_a_fault():
    rows = [["bytes", ["load"], 4], ["bytes", ["save"], 2], ["cut_short", ["lookup", "miss"], 1]]
    rows += [["cut_short", ["load", "timeout"], 3], ["tokens_asked", [], 16]]
    summed = {"bytes_loaded": 4, "bytes_saved": 2, "loads_cut_short_timeout": 3, "tokens_asked": 16}
    assert KVConnectorPlugin.build_kv_connector_stats({"rows": rows}).reduce() == summed
