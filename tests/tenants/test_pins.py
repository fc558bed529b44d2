"""`kvconnector pin` and `unpin`."""

import pytest

from tests.cli import held, put
from tests.local import SLOT
from tests.support import chain
from tests.tenants import HOUR, KEYS, by_tenant, content_of, traces
from tests.tenants.test_shares import SIZES, flood


@pytest.fixture(autouse=True)
def small(store, monkeypatch):
    monkeypatch.setenv("KVC_EVICTION", "lru")
    for name, size in SIZES.items():
        monkeypatch.setenv(f"KVC_{name.upper()}_SIZE", str(size))


def prompt(blocks, name=0):
    return "llama", "--token-ids", [*range(name << 24, (name << 24) + blocks * 16)]


def in_each_tier(prefix):
    return [held(prefix, disk_size=0), held(prefix, dram_size=0)]


def pinned(cli):
    return [by_tenant(cli, tier, "pinned_bytes").total() // SLOT for tier in SIZES]


@pytest.mark.parametrize("keys", [[], KEYS[:1]], ids=["plain", "encrypted"])
def test_a_pinned_prompt_outlasts_a_flood_until_it_is_unpinned(cli, use_keys, keys):
    use_keys(*keys)
    put(chain(20))
    assert "Pinned 160 of 160 tokens: 10 blocks in dram and 10 blocks in disk" in cli("pin", *prompt(10)).out
    flood()
    assert in_each_tier(chain(20)) == [10, 10]
    assert cli("unpin", *prompt(10), "--json").json == {"unpinned_blocks": {"dram": 10, "disk": 10}}
    flood()
    assert in_each_tier(chain(20)) == [0, 0]


@pytest.mark.parametrize("only", ["disk_size", "dram_size"])
def test_a_prompt_that_one_tier_has_is_pinned_in_both(cli, only):
    put(chain(1, 1))
    put(chain(6, salt="alice"), **{only: 0})
    report = cli("pin", *prompt(9), "--salt", "alice", "--json").json
    assert (report["stored_tokens"], report["pinned_blocks"]) == (96, {"dram": 6, "disk": 6})
    flood(["alice"])
    assert in_each_tier(chain(6, salt="alice")) == [6, 6]


def test_blocks_that_two_pinned_prompts_share_stay_until_both_are_unpinned(cli):
    put(chain(10))
    assert [cli("pin", *prompt(blocks)).status for blocks in (4, 10, 10)] == [0, 0, 0]
    assert cli("unpin", *prompt(10)).status == 0
    assert pinned(cli) == [4, 4]
    assert "Nothing was pinned" in cli("unpin", *prompt(2)).out
    assert "Unpinned 4 blocks in dram and 4 blocks in disk" in cli("unpin", "llama", "--all").out
    assert pinned(cli) == [0, 0]


def test_pins_take_at_most_a_quarter_of_a_tier(cli):
    put(chain(30))
    put(chain(10, 1))
    assert cli("pin", *prompt(30)).status == 0
    assert cli("pin", *prompt(10, 1)).fails_with("not pinned in dram", "unpin another")
    assert pinned(cli) == [30, 40]


def test_a_quota_does_not_evict_a_pin(cli):
    put(chain(10))
    cli("pin", *prompt(10))
    flood(prompts=10, quota=24 * SLOT)
    assert in_each_tier(chain(10)) == [10, 10]
    assert all(by_tenant(cli, tier).total() <= 24 for tier in SIZES)


@pytest.mark.parametrize("command", [["clear", "--yes"], ["expire", "--max-age", "1h"]])
def test_clear_and_expiry_win_over_a_pin(cli, store, later, command):
    put(chain(10))
    cli("pin", *prompt(10))
    later(2 * HOUR)
    assert (held(chain(10)), cli(*command).status, traces(content_of(*store.values()), chain(10))) == (10, 0, 0)
    put(chain(10))
    assert pinned(cli) == [0, 0]


def test_a_prompt_that_cannot_be_pinned_is_an_error_that_says_why(cli):
    put(chain(2))
    assert cli("pin", *prompt(2, 1)).fails_with("no block of this prompt is stored")
    assert cli("pin", "mistral", "--token-ids", "1,2").fails_with("'mistral'")
    assert cli("pin", "llama").fails_with("--prompt")
    assert cli("unpin", "llama").fails_with("--all")
    assert cli("unpin", *prompt(2), "--all").fails_with("--all takes no prompt")
