"""The hit rates that `stats` estimates from the store's sample of requests."""

from contextlib import ExitStack

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.cli.estimate import rates
from kvconnector.local import samples
from kvconnector.recording import sample
from tests.cli import LLAMA, QWEN
from tests.eviction.workloads import chat, documents, hit_rate
from tests.local import files, flip
from tests.support import BLOCK, Engine, chain

PAGE = 4096


def serve(trace, blocks, shards=("",), model=LLAMA, **settings):
    """Drive the real store, which holds so many `blocks` of each shard."""
    engines = [Engine(blocks=256, pieces=1, piece_bytes=8, shard=shard) for shard in shards]
    settings |= {"dram_size": blocks * len(set(shards)) * PAGE, "disk_size": 0}
    with ExitStack() as stack:
        connectors = [stack.enter_context(engine.connect(model, **settings)) for engine in engines]
        for ids in trace:
            prefix = kvc.Prefix.from_tokens(np.repeat(ids, BLOCK), BLOCK)
            for connector in connectors:
                connector.save(prefix, engines[0].ids, connector.load(prefix, engines[0].ids).blocks)


def estimate(cli):
    (found,) = cli("stats", "--json").json["estimates"]
    return found


def requests(cli):
    return sum(each["requests"] for each in cli("stats", "--json").json["estimates"])


def stretched(trace, times):
    return [[block * times + n for block in ids for n in range(times)] for ids in trace]


@pytest.mark.parametrize(
    ("policy", "trace", "blocks", "shards"),
    [
        ("default", chat(400), 150, 1),
        ("default", stretched(documents(300), 8), 2000, 1),
        ("lru", chat(220), 200, 3),
    ],
    ids=["chat", "long prompts", "shards"],
)
def test_the_estimate_is_close_to_replay(cli, monkeypatch, policy, trace, blocks, shards):
    monkeypatch.setattr(rates, "_SIMULATED_REQUESTS", 1000)
    serve(trace, blocks, [str(shard) for shard in range(shards)], eviction=policy)
    found = estimate(cli)
    assert (found["requests"], found["policy"]) == (len(trace), policy)
    assert [row["capacity_bytes"] / (blocks * shards * PAGE) for row in found["results"]] == [0.5, 1, 2, 4]
    replayed = [hit_rate(trace, policy, int(blocks * factor)) for factor in (0.5, 1, 2, 4)]
    assert [row["hit_rate"] for row in found["results"]] == pytest.approx(replayed, abs=0.03)
    assert replayed[-1] - replayed[0] > 0.1
    assert f"{found['results'][2]['hit_rate']:.2f}" in cli("stats").out.partition("twice")[2].splitlines()[0]


def test_a_part_of_much_traffic_gives_the_policys_gain(cli, store, monkeypatch):
    monkeypatch.setattr(rates, "_SIMULATED_REQUESTS", 1000)
    serve((trace := chat(4000))[:1], 300)
    (path,) = files(store["dram"], "requests-*")
    with path.open("ab") as file:
        for ids in trace[1:]:
            keys = [block.to_bytes(8, "little") for block in ids]
            file.write(sample.record(0, keys[-1], len(keys), 0, keys, 0))
    replayed = hit_rate(trace, "default", 300)
    assert estimate(cli)["results"][1]["hit_rate"] == pytest.approx(replayed, abs=0.05)
    assert replayed > hit_rate(trace, "lru", 300) + 0.1


def test_too_little_traffic_is_named_as_such(cli):
    serve(chat(20), 5000)
    assert (
        estimate(cli)["results"] == [] and "too little traffic to estimate hit rates: 20 requests" in cli("stats").out
    )
    serve(chat(180, first_id=1000), 5000)
    assert [row["is_filled"] for row in estimate(cli)["results"]] == [False] * 4
    assert "too little traffic to fill" in cli("stats").out


def test_the_calls_of_one_request_and_ranks_with_the_same_kv_count_once(cli, monkeypatch):
    monkeypatch.setattr(sample, "_SAME_REQUEST_SECONDS", 600)
    monkeypatch.setattr(samples.secrets, "randbits", lambda _, writers=iter(range(9)): next(writers))  # noqa: B008
    with (engine := Engine()).connect() as connector:
        prefix = chain(10, prompt_length=8 * BLOCK)
        for start, end in ((0, 4), (4, 8), (8, 9), (9, 10)):
            connector.save(prefix.head(end), engine.ids, start)
        for start, end in ((0, 4), (4, 7)):
            connector.load(prefix.head(end), engine.ids, start)
        connector.save(prefix, engine.ids, 7)
    assert requests(cli) == 2
    serve([[1, 2], [1, 3]], 1000, ["latent"] * 2)
    assert requests(cli) == 4


def test_clear_removes_the_samples_of_what_it_clears(cli, store):
    for model, namespace in ((LLAMA, "default"), (QWEN, "default"), (LLAMA, "other"), (LLAMA, "third")):
        serve(chat(3), 1000, model=model, namespace=namespace)
    assert requests(cli) == 12
    assert cli("clear", "--model", "qwen", "--yes").status == 0 and requests(cli) == 9
    assert cli("clear", "--yes").status == 0 and requests(cli) == 6
    with (engine := Engine()).connect(namespace="other", disk_size=0) as connector:
        connector.save(chain(2), engine.ids)
        assert connector.clear() and requests(cli) == 3
        connector.save(chain(3), engine.ids)
    assert requests(cli) == 4 and len(files(store["dram"], "requests-*")) == 2


def test_the_sample_is_bounded_and_damage_costs_one_request(cli, store, monkeypatch):
    monkeypatch.setattr(samples, "_LEAST_BYTES", 2000)
    monkeypatch.setattr(samples, "_FILE_BYTES", 2000)
    monkeypatch.setattr(samples, "_MOST_FILES", 3)
    for namespace in "abc":
        serve(chat(1), 1000, namespace=namespace)
    serve(chat(100), 1000)
    kept = files(store["dram"], "requests-*")
    assert len(kept) == 3 and max(path.stat().st_size for path in kept) < 2200
    before = requests(cli)
    (older,) = files(store["dram"], "requests-*.old")
    flip(older, 1500)
    assert 10 < requests(cli) == before - 1
    older.write_bytes(b"\xff" * 100)
    assert requests(cli) < before - 1
