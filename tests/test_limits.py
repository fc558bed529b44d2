"""Each stated limit refuses before the memory is spent, and cost grows no faster than the job."""

import gc
import os
import sqlite3
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.dispatch import runner
from kvconnector.local import writeback
from tests.support import ROOT, Engine, chain, run

CAPPED = """
    import itertools, resource
    from kvconnector.settings import Settings
    {setup}
    def refusal(spare_mib, attempt):
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + (spare_mib << 20), resource.RLIM_INFINITY))
        try:
            eval(attempt)
            return "accepted"
        except (ValueError, kvc.ConfigError, MemoryError) as error:
            return repr(error)
    for spare_mib, attempt in {attempts!r}:
        print(refusal(spare_mib, attempt))
"""
SOURCE = os.path.dirname(kvc.__file__)
TOKENS, BYTES, RUNS, FILE = "16,777,216 tokens", "1 GiB", "1,048,576", "1 MiB"


def check_refusals(setup, cases):
    """Each case is the MiB that may be added to the address space, an expression, and words of its error."""
    attempts = [case[:2] for case in cases]
    printed = run(CAPPED.format(setup=setup, attempts=attempts)).splitlines()
    assert [(case[1], line) for case, line in zip(cases, printed, strict=True) if case[2] not in line] == []


def test_each_limit_refuses_under_a_memory_cap(tmp_path):
    (tmp_path / "config.json").symlink_to("/dev/zero")
    setup = "from kvconnector_mooncake.settings import MooncakeSettings as Mooncake; many = np.zeros(1 << 25, np.int8)"
    addresses = "kvc.PagedCache.from_addresses({}, 16, num_blocks=1, dtype='uint8')"
    cases = [
        (16, "kvc.Prefix.from_tokens(range(1 << 24), 16)", "MemoryError"),  # the cap bites
        (16, "kvc.Prefix.from_tokens(range((1 << 24) + 1), 16)", TOKENS),
        (16, "kvc.Prefix.from_tokens(range(1 << 70), 16)", TOKENS),
        (16, "kvc.Prefix.from_tokens(many, 16)", TOKENS),
        (160, "kvc.Prefix.from_tokens(itertools.count(), 16)", TOKENS),  # it has to be read up to the limit
        (16, "kvc.Prefix.from_tokens([], 1 << 40)", TOKENS),
        (16, "kvc.Prefix.from_tokens([], 16, media=[kvc.Media(0, 1 << 40, 'digest')])", TOKENS),
        (16, "kvc.Prefix.from_hashes([b'hash'], 16, first_block=1 << 40)", TOKENS),
        (16, addresses.format("[(4096, 1 << 40, (1 << 30) + 1)]"), BYTES),
        (40, addresses.format("[(4096, 1, 1)] * ((1 << 20) + 1)"), RUNS),
        (40, addresses.format("itertools.repeat((4096, 1, 1))"), RUNS),
        (16, "Settings.load(env_file='/dev/zero')", FILE),
        (16, "os.environ.update(MOONCAKE_CONFIG_PATH='/dev/zero') or Mooncake.read(Settings.load())", FILE),
        (136, f"kvc.ModelIdentity.from_pretrained({str(tmp_path)!r}, weights_version='1')", "64 MiB"),
        (16, "Settings.load(timeout=86401)", "86400"),
    ]
    check_refusals(setup, cases)


def test_tensors_beyond_a_limit_are_refused_under_a_memory_cap():
    setup = "import torch; large = torch.empty(1, 1 << 26, dtype=torch.uint8)"
    cases = [
        (16, "kvc.PagedCache.from_tensors([large] * 17, 16)", BYTES),
        (16, "kvc.PagedCache.from_tensors([large[:, ::2]], 16)", RUNS),
        (16, "kvc.Prefix.from_tokens(large[0], 16)", TOKENS),
    ]
    check_refusals(setup, cases)


def test_the_page_of_limits_gives_the_queues_as_they_are():
    page = (ROOT / "docs/limits.md").read_text()
    for verb, (threads, waiting) in runner._POOLS.items():
        assert f"| {verb.title()} | {threads} | {waiting:,} |" in page


class Meter:
    """Counts work instead of timing it: the core's lines on all threads, and steps of SQLite's machine."""

    def __init__(self, monkeypatch):
        self.lines = self.steps = self._held = 0
        connect = sqlite3.connect

        def counting(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_progress_handler(self._step, 100)
            return connection

        monkeypatch.setattr(sqlite3, "connect", counting)
        # Work behind the calls depends on when its thread wakes. Without that, it is all done by `close`.
        monkeypatch.setattr(writeback, "start_thread", lambda *_: True)

    def _step(self):
        self.steps += 1

    def _trace(self, *_):
        self.lines += 1
        return self._trace

    def _enter(self, frame, *_):
        return self._trace if frame.f_code.co_filename.startswith(SOURCE) else None

    def restart(self):
        gc.collect()
        tracemalloc.reset_peak()
        self.lines, self.steps, self._held = 0, 0, tracemalloc.get_traced_memory()[0]

    @contextmanager
    def reading(self):
        cost, outer = {}, sys.gettrace()
        threading.settrace(self._enter)
        sys.settrace(self._enter)
        tracemalloc.start()
        self.restart()
        try:
            yield cost
            cost.update(lines=self.lines, steps=self.steps, memory=tracemalloc.get_traced_memory()[1] - self._held)
        finally:
            tracemalloc.stop()
            sys.settrace(outer)
            threading.settrace(None)


def ratios(small, large):
    return {name: large[name] / small[name] for name in small if small[name]}


def test_a_million_token_prefix_costs_ten_times_a_tenth_of_it(monkeypatch):
    meter, costs = Meter(monkeypatch), []
    for count in (100_000, 1_000_000):
        tokens, media = np.arange(count), [kvc.Media(at, 500, "digest") for at in range(0, count, 2000)]
        with meter.reading() as cost:
            prefix = kvc.Prefix.from_tokens(tokens, 500, media=media)
            hashed = kvc.Prefix.from_hashes(prefix.keys, 500, media=media)
            assert len(hashed.keys) == count // 500
        costs.append(cost)
    assert max(ratios(*costs).values()) < 12, costs


@pytest.mark.parametrize("tiers", [{}, {"dram_size": 0}], ids=["both", "disk"])
def test_ten_times_the_blocks_cost_at_most_ten_times_as_much(monkeypatch, tmp_path, tiers):
    meter, costs = Meter(monkeypatch), []
    for blocks in (100, 1000):
        engine, prefix = Engine(blocks, pieces=1, piece_bytes=64), chain(blocks)
        folders = {"dram_dir": tmp_path / str(blocks), "disk_dir": tmp_path / str(blocks)}
        with meter.reading() as cost, engine.connect(**folders, **tiers) as connector:
            meter.restart()
            assert connector.save(prefix, engine.ids).blocks == blocks
            assert connector.lookup(prefix) == connector.load(prefix, engine.ids).blocks == blocks
        costs.append(cost)
    assert len(ratios(*costs)) == 3
    assert max(ratios(*costs).values()) < 12, costs


def test_a_call_costs_no_more_in_a_store_of_ten_times_the_blocks(monkeypatch, tmp_path):
    meter, costs, engine = Meter(monkeypatch), [], Engine(500, pieces=1, piece_bytes=64)
    for chains in (1, 10):
        settings = {"dram_dir": tmp_path / str(chains), "dram_size": chains * 500 * 4096, "disk_size": 0}
        with engine.connect(**settings) as connector:
            for name in range(chains):
                connector.save(chain(500, name), engine.ids)
        with meter.reading() as cost, engine.connect(**settings) as connector:
            meter.restart()
            for name in range(20, 24):  # the store is full, so these evict
                assert connector.save(chain(50, name), engine.ids).blocks == 50
                assert connector.lookup(chain(50, name)) == connector.load(chain(50, name), engine.ids).blocks == 50
        costs.append(cost | {"memory": max(cost["memory"], 1 << 20)})  # the policy takes nearly that to fit its model
    assert max(ratios(*costs).values()) < 2, costs
