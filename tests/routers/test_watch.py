"""`Connector.watch` on a real store, which other connectors and processes change."""

import os
import random
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

import kvconnector as kvc
from kvconnector.backend import Scope
from kvconnector.dispatch.watch import follower, tier_view, tree
from kvconnector.local.change_feed import JournalFeed
from kvconnector.local.index import journal
from tests.routers.ledger import Ledger, held_by_tier, reachable
from tests.support import BLOCK, MODEL, Engine, chain, eventually, run

SMALL = {"blocks": 200, "pieces": 1}


class Router(Ledger):
    """Names each block by its key."""

    def __init__(self, connector):
        super().__init__()
        self.watch = connector.watch(self.take)

    def take(self, changes):
        for change in changes:
            if list(change.details[change.offset :][: len(change.names)]) != list(change.names):
                self.faults.append("the details are of other blocks")
            self.note(change.tier, change.is_stored, change.names, change.parent)

    def follow(self, prefix, names=None, **options):
        names = names or prefix.keys
        self.watch.follow(prefix, names, lambda first, end: names[first:end], **options)

    def comes_to_know(self, dram=(), disk=()):
        expected = set(dram), set(disk)
        eventually(lambda: (self.known("dram"), self.known("disk")) == expected)


@pytest.fixture(autouse=True)
def settings(store, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "8MB")
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    monkeypatch.setattr(follower, "_SHORTEST_PAUSE", 0.005)
    monkeypatch.setattr(follower, "_LONGEST_PAUSE", 0.02)
    monkeypatch.setattr(tier_view, "_HUNG_SECONDS", 120)


@pytest.fixture
def engine():
    return Engine(**SMALL)


@pytest.fixture
def connector(engine):
    with engine.connect() as connector:
        yield connector


def settled(router, engine, connector, name=99):
    """Store one more block and wait for its news, which come after those of everything before it."""
    router.follow(marker := chain(1, name))
    engine.save(connector, marker)
    eventually(lambda: marker.keys[0] in router.known("dram"))
    return router.known("dram") - set(marker.keys)


def index_of(folder):
    (path,) = folder.glob("**/index.db")
    return closing(sqlite3.connect(path, isolation_level=None, timeout=60))


def journal_rows(folder):
    with index_of(folder) as index:
        return index.execute("SELECT count(*) FROM journal").fetchone()[0]


def test_what_another_process_stores_and_clears_is_reported(connector):
    router = Router(connector)
    router.follow(chain(150))
    run("(engine := Engine(blocks=200, pieces=1)).save(engine.connect(), chain(140))")
    router.comes_to_know(chain(140).keys)
    run("Engine().connect().clear()")
    router.comes_to_know()


def test_a_block_is_announced_only_while_every_shard_has_it():
    shards = [Engine(**SMALL, shard=str(number)) for number in range(3)]
    windowed = Engine(**SMALL, group="window", window=32)
    with kvc.connect(MODEL, [each.cache.layout for each in [windowed, *shards]]) as scheduler:
        router = Router(scheduler)
        router.follow(chain(100))
        for shard, blocks in zip(shards, (100, 70, 90), strict=True):
            assert not router.announcements
            shard.save(scheduler.with_cache(shard.cache), chain(blocks))
        router.comes_to_know(chain(70).keys)
        shards[1].save(scheduler.with_cache(shards[1].cache), chain(100))
        router.comes_to_know(chain(90).keys)


def test_blocks_after_a_gap_wait_for_their_parents(engine, connector):
    router = Router(connector)
    router.follow(chain(5))
    router.follow(chain(80))
    engine.save(connector, chain(80), start=10)
    assert not settled(router, engine, connector)
    engine.save(connector, chain(10))
    router.comes_to_know(chain(80).keys + chain(1, 99).keys)


@pytest.mark.parametrize("seed", range(3))
def test_two_routers_know_just_what_is_stored_after_evictions_from_both_tiers(seed, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "2MB")
    monkeypatch.setenv("KVC_DISK_SIZE", "8MB")
    chance, shards = random.Random(seed), [Engine(**SMALL, shard=str(number)) for number in range(2)]
    layouts, conversations, prefixes = [shard.cache.layout for shard in shards], [[]], []
    with kvc.connect(MODEL, layouts) as first, kvc.connect(MODEL, layouts) as second:
        routers = [Router(first), Router(second)]
        with shards[0].connect() as writer:
            for step in range(60):
                earlier = chance.choice(conversations)
                kept = earlier[: chance.choice([0, chance.randrange(1500), 1500])]
                conversations.append(kept + chance.choices(range(1000), k=chance.randrange(BLOCK, 1500)))
                prefixes.append(prefix := kvc.Prefix.from_tokens(conversations[-1], BLOCK))
                for router in routers:
                    router.follow(prefix)
                for shard in shards:
                    shard.save(writer.with_cache(shard.cache), prefix)
                if step == 15:
                    writer.clear()
        asked = {key for prefix in prefixes for key in prefix.keys}
        held = reachable(held_by_tier([Scope("default", MODEL, None, each) for each in layouts], asked), prefixes)
        assert held["dram"] and held["disk"] - held["dram"] and asked - held["disk"]
        for router in routers:
            router.comes_to_know(**held)


def test_a_chain_given_in_overlapping_pieces_is_announced_once(engine, connector):
    router, hashes = Router(connector), [f"hash {number}" for number in range(12)]
    engine.save(connector, kvc.Prefix.from_hashes(hashes, BLOCK))
    for first, end in (0, 3), (3, 6), (2, 9), (0, 12):
        piece = kvc.Prefix.from_hashes(hashes[first:end], BLOCK)
        router.follow(piece, hashes[first:end], parent=hashes[first - 1] if first else None)
    router.comes_to_know(hashes)
    assert router.announcements == 12


def test_a_name_that_comes_to_stand_for_other_kv_is_withdrawn_first(engine, connector):
    router, names = Router(connector), list(range(8))
    router.follow(chain(8, adapter="old"), names)
    engine.save(connector, chain(8, adapter="old"))
    router.comes_to_know(names)
    router.follow(chain(8, adapter="new"), names)
    router.comes_to_know()
    engine.save(connector, chain(6, adapter="new"))
    router.comes_to_know(names[:6])


def test_other_kv_under_a_later_name_leaves_the_earlier_blocks_and_their_other_branches(engine, connector):
    router, names = Router(connector), list(range(8))
    old, new = (chain(8, media=[kvc.Media(5 * BLOCK, 1, digest)]) for digest in ("old", "new"))
    for prefix, its_names in (old, names), (chain(7), [*names[:5], "a", "b"]):
        router.follow(prefix, its_names)
        engine.save(connector, prefix)
    router.comes_to_know([*names, "a", "b"])
    router.follow(new, names)
    router.comes_to_know([*names[:5], "a", "b"])
    engine.save(connector, new)
    router.comes_to_know([*names, "a", "b"])


def test_a_tier_that_fails_for_a_moment_is_announced_again_in_full(engine, connector, monkeypatch):
    router, changes = Router(connector), JournalFeed.changes
    for name in range(100):
        engine.save(connector, chain(2, name))
        router.follow(chain(2, name))
    router.comes_to_know(stored := [key for name in range(100) for key in chain(2, name).keys])
    monkeypatch.setattr(tree, "MOST_ABSENT_BLOCKS", 100)
    monkeypatch.setattr(JournalFeed, "changes", lambda feed: os.close(-1))
    router.comes_to_know()
    monkeypatch.setattr(JournalFeed, "changes", changes)
    router.comes_to_know(stored)


def test_a_start_that_pieces_keep_continuing_outlasts_them(engine, connector, monkeypatch):
    monkeypatch.setattr(tree, "MOST_BLOCKS", 100)
    router = Router(connector)
    for name in ["system", *"abcdef"]:
        engine.save(connector, piece := kvc.Prefix.from_hashes([name], BLOCK))
        router.follow(piece, [name], parent=None if name == "system" else "system")
        eventually(lambda name=name: name in router.known("dram"))
    router.comes_to_know(["system", "e", "f"])


def test_repeat_announces_everything_again_and_another_model_withdraws_it(engine, connector):
    router = Router(connector)
    router.follow(chain(4))
    router.follow(chain(9))
    engine.save(connector, chain(9))
    router.comes_to_know(chain(9).keys)
    router.watch.repeat()
    eventually(lambda: router.announcements == 18)
    connector.switch_model(kvc.ModelIdentity(MODEL.weights))
    assert settled(router, engine, connector) == set(chain(9).keys)
    connector.switch_model(kvc.ModelIdentity("other weights"))
    router.comes_to_know()


def test_closing_the_connector_withdraws_everything_and_ends_the_threads(engine):
    with engine.connect() as connector:
        router = Router(connector)
        settled(router, engine, connector)
    router.comes_to_know()
    eventually(lambda: all(thread.name != "kvconnector-watch" for thread in threading.enumerate()))


def test_no_journal_is_written_without_a_watch_and_it_stops_after_the_last(engine, connector, store, monkeypatch):
    monkeypatch.setattr(journal, "_AHEAD", 1000)
    monkeypatch.setattr(journal, "_RENEWAL", 100)
    engine.save(connector, chain(100))
    assert not journal_rows(store["dram"])
    router = Router(connector)
    settled(router, engine, connector)
    router.watch.close()
    eventually(lambda: all(thread.name != "kvconnector-watch" for thread in threading.enumerate()))
    before = journal_rows(store["dram"])
    for name in range(1, 9):
        engine.save(connector, chain(100, name))
    assert journal_rows(store["dram"]) == before + 2


@pytest.mark.parametrize("has_company", [False, True])
def test_a_watch_that_falls_behind_the_journal_catches_up(engine, connector, monkeypatch, has_company):
    for name, size in {"_AHEAD": 2000, "_BEHIND": 500, "_RENEWAL": 100}.items():
        monkeypatch.setattr(journal, name, size)
    router, stuck, go_on = Router(connector), threading.Event(), threading.Event()
    router.follow(chain(50))
    router.follow(chain(50, 20))
    engine.save(connector, chain(50))
    router.comes_to_know(chain(50).keys)
    router.watch.follow(chain(1, 50), ["slow"], lambda *_: (stuck.set(), go_on.wait(120)))
    assert stuck.wait(120)
    company = Router(connector) if has_company else None
    for name in range(1, 21):
        engine.save(connector, chain(50, name))
        if name == 10:
            connector.clear()
        if company:
            settled(company, engine, connector, 100 + name)
    go_on.set()
    router.comes_to_know(chain(50, 20).keys)


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE counters SET value = 'text' WHERE name = 'journal'",
        "UPDATE counters SET value = value + 12345 WHERE name = 'journal'",
        "UPDATE counters SET value = 0 WHERE name LIKE 'journal%'",
        "DROP TABLE journal",
        "wipe",
    ],
)
def test_a_damaged_journal_or_a_wiped_store_leaves_no_wrong_claim(engine, connector, store, harm):
    router = Router(connector)
    router.follow(chain(20))
    engine.save(connector, chain(20))
    router.comes_to_know(chain(20).keys)
    if harm == "wipe":
        shutil.rmtree(store["dram"])
        router.comes_to_know()
        assert not store["dram"].exists()
    else:
        with index_of(store["dram"]) as index:
            index.execute(harm)
    connector.clear()
    router.comes_to_know()
    eventually(lambda: engine.save(connector, chain(12)).blocks == 12)
    router.comes_to_know(chain(12).keys)


def test_a_disk_that_hangs_is_withdrawn_and_does_not_hold_up_dram(engine, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "32MB")
    works, changes = threading.Event(), JournalFeed.changes
    monkeypatch.setattr(JournalFeed, "changes", lambda feed: (feed.tier == "dram" or works.wait(120)) and changes(feed))
    works.set()
    with engine.connect() as connector:
        router = Router(connector)
        router.follow(chain(30))
        engine.save(connector, chain(10))
        router.comes_to_know(chain(10).keys, chain(10).keys)
        monkeypatch.setattr(tier_view, "_HUNG_SECONDS", 0.5)
        works.clear()
        engine.save(connector, chain(30))
        router.comes_to_know(chain(30).keys)
        works.set()
        router.comes_to_know(chain(30).keys, chain(30).keys)


def test_past_its_limit_the_watch_withdraws_the_least_recently_requested(engine, connector, monkeypatch):
    monkeypatch.setattr(tree, "MOST_BLOCKS", 400)
    router = Router(connector)
    for name in (0, 1, 2, 0, 3):
        engine.save(connector, chain(100, name))
        router.follow(chain(100, name))
    router.comes_to_know(key for name in (0, 2, 3) for key in chain(100, name).keys)


def test_requests_that_are_never_stored_do_not_push_out_those_that_are(engine, connector, monkeypatch):
    monkeypatch.setattr(tree, "MOST_BLOCKS", 1000)
    monkeypatch.setattr(tree, "MOST_ABSENT_BLOCKS", 300)
    router = Router(connector)
    engine.save(connector, chain(100))
    router.follow(chain(100))
    for name in range(1, 20):
        router.follow(chain(100, name))
    assert settled(router, engine, connector) == set(chain(100).keys)


def test_an_error_in_the_engines_callback_is_logged_and_the_watch_goes_on(engine, connector, caplog):
    reports = []
    watch = connector.watch(lambda changes: (reports.append(changes), 1 / 0))
    for count in (1, 2):
        engine.save(connector, chain(3, count))
        watch.follow(chain(3, count), [(count, place) for place in range(3)], lambda *_: None)
        eventually(lambda count=count: len(reports) == count)
    assert "ZeroDivisionError" in caplog.text
    watch.follow(chain(3, 1), "abc", lambda *_: 1 / 0)
    watch.follow(chain(3, 1), "xyz", lambda *_: None)
    eventually(lambda: len(reports) == 3)
    assert [change.names for change in reports[2]] == [tuple("xyz")]
    with pytest.raises(ValueError, match="tail"):
        watch.follow(chain(3).tail(1), [1, 2], print)
