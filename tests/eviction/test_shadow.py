"""The default policy against LRU, on workloads that are made to defeat it."""

from functools import partial

import pytest

from kvconnector.cli.replay import caches, runs
from kvconnector.eviction import history, policy
from kvconnector.eviction.shadow import Shadow
from tests.eviction import workloads as w

MOST_LOSS = 0.005
REQUESTS = 1200


def hot_then_recent():
    return [[number * 7 % 211 + 10**6] for number in range(600)] + w.recent(900)


def changing(period, *workloads):
    return partial(w.alternating, REQUESTS, period, *workloads)


@pytest.mark.parametrize(
    ("workload", "capacity"),
    [
        pytest.param(partial(w.random_returns, REQUESTS), 200, id="random returns"),
        pytest.param(partial(w.random_returns, REQUESTS, open_chats=10), 300, id="LRU hits nearly all"),
        pytest.param(partial(w.recent, REQUESTS), 100, id="the most recent returns"),
        pytest.param(partial(w.loop, 600), 200, id="a loop that just fits"),
        pytest.param(partial(w.late_forks, 600), 200, id="forks inside a stretch"),
        pytest.param(hot_then_recent, 220, id="hot blocks go cold"),
        pytest.param(changing(400, w.scan, w.twice), 180, id="a scan begins to return"),
        pytest.param(changing(400, partial(w.loop, prompts=22), w.twice, w.random_returns), 600, id="a loop ends"),
        pytest.param(changing(100, w.chat, w.recent), 500, id="traffic changes often"),
        pytest.param(partial(w.adversary, REQUESTS, 200, 40), 200, id="an adversary"),
    ],
)
def test_the_default_policy_is_never_much_worse_than_lru(workload, capacity):
    trace = workload()
    assert w.hit_rate(trace, "default", capacity) >= w.hit_rate(trace, "lru", capacity) - MOST_LOSS


@pytest.mark.parametrize(
    ("workload", "capacity", "error"), [(w.chat, 200, 0), (w.agents, 300, 0.01), (w.late_forks, 120, 0.02)]
)
def test_the_shadow_knows_what_lru_would_hit(monkeypatch, workload, capacity, error):
    estimates, estimate, trace = [], Shadow.lru_hits, workload(300)
    monkeypatch.setattr(Shadow, "lru_hits", lambda *given: estimates.append(estimate(*given)) or estimates[-1])
    w.hit_rate(trace, "default", capacity)
    assert sum(estimates) / sum(map(len, trace)) == pytest.approx(w.hit_rate(trace, "lru", capacity), abs=error)


def test_a_history_that_is_too_short_for_the_capacity_gives_lru(monkeypatch):
    monkeypatch.setattr(history, "MOST_MARKS", 128)
    trace = w.chains(w.chat(400))
    ours, lru = (caches.RankedCache(eviction, 600, 16) for eviction in (policy.Learned(), policy.Lru()))
    for cache in (ours, lru):
        runs.hit_rate(trace, cache, lambda _: None)
    assert [runs.leading(chain, ours) for chain in trace] == [runs.leading(chain, lru) for chain in trace]
