"""The limits in a request's `kv_transfer_params`, and its cache salt as a tenant."""

import json

import pytest

from kvconnector_vllm.scheduler import opt_outs
from tests.plugins.vllm.interface.rig import prompt
from tests.support import run

TEXT = prompt(200)


@pytest.mark.parametrize(("most", "stored"), [(0, 0), (70, 64), (2**63, 192)])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_only_the_tokens_within_max_offload_tokens_are_saved(start, asynchronous, most, stored):
    start(chunk=48, asynchronous=asynchronous).run(TEXT, 40, marks={"max_offload_tokens": most})
    assert start().run(TEXT) == stored


def test_generated_tokens_count_toward_max_offload_tokens(start):
    name = (rig := start()).add(TEXT, 100, marks={"max_offload_tokens": 230})
    rig.drain()
    assert start().run([*TEXT, *rig.generated[name]]) == 224


def test_a_request_that_saves_nothing_still_loads(start, faults):
    start().run(TEXT[:100])
    faults.calls.clear()
    assert (start().run(TEXT, marks={"max_offload_tokens": 0}), faults.calls["save"]) == (96, 0)


@pytest.mark.parametrize("kind", ["full", "sliding"])
@pytest.mark.parametrize("most", [0, 70, 5000])
def test_at_most_max_load_tokens_are_loaded(start, kind, most):
    start(kind).run(TEXT)
    loaded = start(kind).run(TEXT, marks={"max_load_tokens": most})
    assert loaded == min(192, most // 16 * 16) or (kind, most, loaded) == ("sliding", 70, 0)  # no window ends there


def test_max_load_tokens_counts_from_the_end_of_vllms_own_hit(start):
    start().run(TEXT)
    (rig := start(caching=True)).run(TEXT[:70])
    assert rig.run(TEXT, marks={"max_load_tokens": 32}) == 32


def test_a_request_that_loads_nothing_still_saves(start):
    start().run(TEXT, marks={"max_load_tokens": 0, "kv_load_tiers": []})
    assert start().run(TEXT) == 192


@pytest.mark.parametrize(
    ("tiers", "loaded"),
    [
        ([], 64),
        ([{"medium": "CPU"}], 64),
        ([{"medium": "STORAGE", "locality": "REMOTE"}], 64),
        ([{"medium": "cpu"}, {"medium": "storage"}], 192),
        ([{"locality": "LOCAL"}], 192),
        ([{}], 192),
    ],
)
def test_kv_load_tiers_chooses_among_the_tiers_behind_dram(start, monkeypatch, tiers, loaded):
    start().run(TEXT[:70])
    monkeypatch.setenv("KVC_DISK_SIZE", "64MB")
    with monkeypatch.context() as patch:
        patch.setenv("KVC_DRAM_SIZE", "0")
        start().run(TEXT)
    assert start().run(TEXT, marks={"kv_load_tiers": tiers}) == loaded


@pytest.mark.parametrize("name", ["max_offload_tokens", "max_load_tokens", "kv_load_tiers"])
def test_a_bad_value_is_ignored_with_one_warning_that_does_not_quote_it(start, monkeypatch, name):
    warnings, rig = [], start()
    monkeypatch.setattr(opt_outs.logger, "warning", lambda text, *values: warnings.append(text % values))
    values = [-1, "\x1b[2J", 1.5, True, float("nan"), {"a": 1}, [None], [{"medium": ["CPU"]}], [{"locality": "\x1b"}]]
    for number, value in enumerate(values):
        assert [rig.run(prompt(40, number), marks={name: value}) for _ in range(2)] == [0, 32]
    assert 1 <= len(warnings) <= 2 and all(name in text and text.isprintable() for text in warnings)


def test_a_requests_cache_salt_can_be_erased(start):
    def command(*arguments):
        return json.loads(run("from kvconnector.cli import main; main()", *arguments, "--json"))

    rig, salts = start(parallel={"tensor_parallel_size": 2}), ["alice", "bob", None]
    for salt in salts:
        rig.run(TEXT, cache_salt=salt)
    assert command("clear", "--salt", "alice", "--yes")["removed_blocks"] == {"dram": 24}
    assert [rig.run(TEXT, cache_salt=salt) for salt in salts] == [0, 192, 192]
