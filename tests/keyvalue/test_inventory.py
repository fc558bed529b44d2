"""`stats`, `verify` and `explain` on a key-value store."""

import threading

import pytest

import kvconnector as kvc
from kvconnector.keyvalue import inventory, objects
from kvconnector.settings import Settings
from tests.cli import held, put
from tests.cli.conftest import cli
from tests.dispatch.test_catalog import backend, entries
from tests.keyvalue.test_backend import FirstWriteWins, Overwriting
from tests.support import Engine, chain

__all__ = ["backend", "cli"]

SIZE = Engine().cache.layout.block_bytes + objects.TRAILER_BYTES
EXPLAIN = ("explain", "llama", "--token-ids", [*range(90)], "--json")


class Lists:
    def list_object_sizes(self, prefix, seconds):
        return [(name, len(value)) for name, value in self.values.items() if name.startswith(prefix)]


class Listing(Lists, FirstWriteWins):
    pass


class ListingWithoutDelete(Lists, Overwriting):
    pass


def over(kind):
    return pytest.mark.parametrize("backend", [kind], indirect=True)


def blocks(backend):
    return [name for name, value in backend.values.items() if len(value) == SIZE]


@over(Listing)
def test_stats_counts_the_engines_blocks_of_this_namespace_and_nothing_else(cli, backend, monkeypatch):
    monkeypatch.setattr(inventory, "_PAGE_NAMES", 2)
    put(chain(5))
    put(chain(2), engine=Engine(piece_bytes=100))
    put(chain(4), namespace="other")
    backend.values[objects.name_prefix("default") + "not a block"] = b"x" * 100
    backend.values[objects.name_prefix("default") + "0" * 64] = bytes(64 + objects.TRAILER_BYTES)  # a claim's size
    report = cli("stats", "--json").json
    assert [(row["tier"], row["blocks"], row["bytes"]) for row in report["tiers"]] == [
        ("dictionary", 7, 5 * SIZE + 2 * 416)
    ]
    assert [(row["namespace"], row["blocks"]) for row in report["namespaces"]] == [("default", {"dictionary": 7})]
    assert [(row["model"], row["blocks"]) for row in report["identities"]] == [("llama", {})] * 2
    assert report["not_covered"] == [] and "unknown" in cli("stats").out


@over(Listing)
@pytest.mark.parametrize(
    "harm",
    [
        lambda value, other: bytes([value[0] ^ 1]) + value[1:],
        lambda value, other: value[:-1] + b"\1",
        lambda value, other: value[:-1],
        lambda value, other: value[-16:],
        lambda value, other: b"",
        lambda value, other: other,
    ],
    ids=["bit", "trailer", "cut", "trailer alone", "empty", "another block's"],
)
def test_verify_finds_a_damaged_object_and_drops_only_that(cli, backend, harm):
    put(chain(4))
    assert "Every block is intact" in cli("verify").out
    names = blocks(backend)
    backend.values[names[2]] = harm(backend.values[names[2]], backend.values[names[1]])
    before = set(backend.values)
    found = cli("verify", "--json")
    assert found.fails_with("1 bad block,") and set(backend.values) == before
    assert [(row["blocks"], row["bad_blocks"]) for row in found.json["tiers"]] == [(4, 1)]
    assert cli("verify", "--drop", "--json").json["dropped_blocks"] == 1
    assert set(backend.values) == before - {names[2]} and held(chain(4)) == 2


@over(Listing)
def test_verify_reports_a_damaged_catalog_entry_and_passes_over_an_evicted_block(cli, backend, monkeypatch):
    put(chain(3))
    backend.values[entries(backend)[0]][0] ^= 1
    listing = Lists.list_object_sizes(backend, "", 0)
    del backend.values[blocks(backend)[0]]
    monkeypatch.setattr(backend, "list_object_sizes", lambda *_: listing)
    assert [(row["blocks"], row["bad_blocks"]) for row in cli("verify", "--json").json["tiers"]] == [(2 + 1, 1)]


@over(ListingWithoutDelete)
def test_drop_does_not_claim_to_work_without_delete(cli, backend):
    put(chain(1))
    backend.values[blocks(backend)[0]][0] ^= 1
    assert cli("verify", "--drop").fails_with("cannot delete them")


@over(FirstWriteWins)
def test_explain_finds_damage_in_a_store_that_cannot_list(cli, backend):
    put(chain(4))
    assert cli("verify").fails_with("dictionary cannot answer", "cannot list its blocks")
    backend.values[blocks(backend)[2]][0] ^= 1
    prefix = cli(*EXPLAIN).json["identities"][0]["prefix"]
    assert (prefix["reason"], prefix["by_tier"]) == ("corrupt", {"dictionary": 32})


@over(Listing)
def test_a_listing_that_fails_or_hangs_is_reported_and_the_identities_are_still_shown(cli, backend, monkeypatch):
    put(chain(1))
    monkeypatch.setattr(backend, "list_object_sizes", lambda *_: {}["out of order"])
    report = cli("stats", "--json").json
    assert "out of order" in report["not_covered_reasons"]["dictionary"] and len(report["identities"]) == 1
    released = threading.Event()
    monkeypatch.setattr(backend, "list_object_sizes", lambda *_: released.wait())
    settings = Settings.load(timeout=0.01)
    (tier,) = backend.open_inventories(settings, lambda: backend(settings))
    try:
        with pytest.raises(kvc.BackendUnavailable, match="no answer"):
            list(tier.usage())
    finally:
        released.set()


@over(Listing)
def test_an_object_that_is_repaired_after_it_was_listed_is_not_dropped(cli, backend, monkeypatch):
    put(chain(2))
    listed = Listing.list_object_sizes

    def as_it_was(self, prefix, seconds):
        return [(name, size - (name == blocks(backend)[0])) for name, size in listed(self, prefix, seconds)]

    monkeypatch.setattr(Listing, "list_object_sizes", as_it_was)
    assert cli("verify", "--drop", "--json").json["dropped_blocks"] == 0
    assert held(chain(2)) == 2


@over(Listing)
def test_damage_that_was_found_before_the_store_failed_is_reported(cli, backend, monkeypatch):
    put(chain(3))
    backend.values[blocks(backend)[0]] = b"too short"

    def get(self, names, buffers, seconds):
        if len(buffers[0]) == SIZE:  # the intact blocks, which are checked after the shorter object
            raise ConnectionError("gone")
        return FirstWriteWins.get(self, names, buffers, seconds)

    monkeypatch.setattr(Listing, "get", get)
    found = cli("verify", "--json")
    assert found.fails_with("1 bad block") and found.json["not_covered"] == ["dictionary"]


@over(Listing)
def test_explain_does_not_deny_blocks_that_the_catalog_lacks(cli, backend):
    put(chain(2))
    for name in set(backend.values) - set(blocks(backend)):
        del backend.values[name]
    shown = cli("explain", "llama").out
    assert "Nothing is stored" not in shown and "There may still be blocks in dictionary" in shown
    assert cli("explain", "llama", "--json").json["from_catalog"] == ["dictionary"]
