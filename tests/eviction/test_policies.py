import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvconnector.cli.replay import caches, runs
from kvconnector.eviction import history, policy
from tests.eviction.workloads import agents, chains, chat, documents, hit_rate, recent


def by_the_book(trace, name, capacity):
    """Offer every block, then evict down to the capacity, one slow choice at a time."""
    held, hits = {}, 0
    for now, ids in enumerate(trace):
        hits += next((depth for depth, block in enumerate(ids) if block not in held), len(ids))
        for depth, block in enumerate(ids):
            upcoming = next((later for later in range(now + 1, len(trace)) if block in trace[later]), len(trace))
            score = {"lru": (now, -depth), "fifo": held.get(block, (now, -depth)), "clairvoyant": (-upcoming, -depth)}
            held[block] = score[name]
        held = dict(sorted(held.items(), key=lambda item: item[1], reverse=True)[:capacity])
    return hits / sum(map(len, trace))


@settings(max_examples=60)
@given(st.lists(st.text("12", min_size=1, max_size=6), min_size=1, max_size=25), st.integers(1, 15))
def test_the_baselines_agree_with_their_definitions(prompts, capacity):
    trace = [[int(prompt[:end]) for end in range(1, len(prompt) + 1)] for prompt in prompts]
    for name in ("lru", "fifo", "clairvoyant"):
        assert hit_rate(trace, name, capacity) == by_the_book(trace, name, capacity)
    assert hit_rate(trace, "default", capacity) <= hit_rate(trace, "clairvoyant", capacity)


@pytest.mark.parametrize(
    ("workload", "capacity", "gain"), [(chat, 200, 0.14), (documents, 400, 0.05), (agents, 300, 0.05)]
)
def test_the_default_policy_beats_lru_where_there_is_something_to_learn(workload, capacity, gain):
    trace = workload(1500)
    assert hit_rate(trace, "default", capacity) > hit_rate(trace, "lru", capacity) + gain


def test_a_new_workload_is_learned_after_an_old_one():
    old, new = recent(1500), chat(3000, first_id=10**6)
    later = hit_rate(old + new, "default", 200) * sum(map(len, old + new))
    earlier = hit_rate(old, "default", 200) * sum(map(len, old))
    assert (later - earlier) / sum(map(len, new)) > hit_rate(new, "lru", 200) + 0.1


def test_the_history_forgets_its_oldest_marks(monkeypatch):
    monkeypatch.setattr(history, "MOST_MARKS", 64)
    learned, trace = policy.Learned(), chains(documents(300))
    runs.hit_rate(trace, caches.RankedCache(learned, 100, 16), lambda _: None)
    assert len(learned.history._open) <= len(learned.history.columns("born")[0]) == 64
    assert len(trace[-1]) in learned.history.along(trace[-1])
    assert len(trace[0]) not in learned.history.along(trace[0])


def test_prefetching_the_queue_moves_hits_from_the_disk_to_dram():
    trace = chains(chat(600))
    result = runs.with_queue(trace, "lru", 200, 16, 10**6, 8, lambda _: None)
    assert result["hit_rate_with_disk"] == pytest.approx(1 - len(set().union(*trace)) / sum(map(len, trace)))
    assert result["dram_share"] < 0.5
    assert result["dram_share_with_prefetch"] > 0.99
