"""Quotas, and the equal share that each tenant keeps without any."""

import pytest
from prometheus_client import generate_latest

import kvconnector as kvc
from tests.cli import LLAMA, NASTY, held, put
from tests.local import SLOT, check_arena
from tests.support import Engine, chain
from tests.tenants import HOUR, allocated, by_tenant, digest

SIZES = {"dram": 128 * SLOT, "disk": 256 * SLOT}


@pytest.fixture(params=SIZES)
def tier(request, store, monkeypatch):
    for name, size in SIZES.items():
        monkeypatch.setenv(f"KVC_{name.upper()}_SIZE", str(size if name == request.param else 0))
    return request.param


def flood(salts=(None,), prompts=60, **settings):
    """Save and reuse far more than either tier holds. Returns the last prompt."""
    with (engine := Engine()).connect(LLAMA, **settings) as connector:
        for number in range(prompts):
            engine.save(connector, prefix := chain(12, 1 + number, salt=salts[number % len(salts)]))
            engine.load(connector, prefix)
    return prefix


@pytest.mark.parametrize("eviction", ["default", "lru"])
@pytest.mark.parametrize("flooder", [{"namespace": "noisy"}, {"salts": ["noisy"]}], ids=["namespace", "salt"])
def test_a_flood_leaves_another_tenant_its_blocks(cli, store, tier, flooder, eviction):
    put(chain(48))
    flood(**flooder, eviction=eviction)
    assert held(chain(48)) == 48
    assert 48 + 60 < by_tenant(cli, tier).total() <= SIZES[tier] // SLOT
    assert allocated(store[tier], "arena" if tier == "dram" else "*") <= SIZES[tier]


def test_a_flood_leaves_another_namespace_its_blocks_in_both_tiers_at_once(cli, monkeypatch):
    for name, size in SIZES.items():
        monkeypatch.setenv(f"KVC_{name.upper()}_SIZE", str(size))
    put(chain(48))
    flood(namespace="noisy")
    assert [by_tenant(cli, tier)["default", "none"] for tier in SIZES] == [48, 48]


def test_a_namespace_gains_nothing_from_using_many_salts(tier):
    put(chain(48))
    flood([f"salt {number}" for number in range(60)], namespace="noisy", eviction="lru")
    assert held(chain(48)) == 48


@pytest.mark.parametrize("quota", [None, 32 * SLOT])
def test_a_new_salt_gets_room_however_many_there_are(cli, tier, quota):
    last = flood([f"salt {number}" for number in range(150)], 150, eviction="lru", quota=quota)
    assert held(last) > 0 and by_tenant(cli, tier).total() <= (quota or SIZES[tier]) // SLOT


def test_a_tenant_may_fill_the_tier_until_another_wants_its_share(cli, tier):
    flood(namespace="first", eviction="lru")
    alone = by_tenant(cli, tier)["first", "none"]
    last = flood(namespace="second", eviction="lru")
    shared = by_tenant(cli, tier)
    assert alone > 0.55 * SIZES[tier] / SLOT and held(last, namespace="second") == 12
    assert all(0.4 * alone < count < 0.65 * alone for count in shared.values()) and len(shared) == 2


def test_a_tenant_that_has_gone_idle_has_no_share(tier, later):
    put(chain(48))
    later(HOUR)
    flood(namespace="noisy", eviction="lru")
    assert held(chain(48)) == 0


@pytest.mark.parametrize("as_share", [False, True])
def test_a_namespace_stays_within_its_quota_and_replaces_its_own_blocks(cli, tier, as_share):
    put(chain(48), namespace="other")
    quota = f"{100 * 32 * SLOT / SIZES[tier]}%" if as_share else "512k"
    last = flood([None, "alice"], 20, quota=quota, eviction="lru")
    counts = by_tenant(cli, tier)
    assert (counts.pop(("other", "none")), held(last)) == (48, 12)
    assert 24 <= counts.total() <= 32


def test_each_salt_stays_within_the_salt_quota_and_requests_without_one_are_free(cli, tier):
    last = flood([None, "alice", "bob"], 12, salt_quota=20 * SLOT, eviction="lru")
    counts = by_tenant(cli, tier)
    assert (counts.pop(("default", "none")), held(last)) == (48, 12)
    assert counts.keys() == {("default", digest("alice")), ("default", digest("bob"))}
    assert all(12 <= count <= 20 for count in counts.values())


@pytest.mark.parametrize("quota", [0, 5])
def test_a_prompt_beyond_the_quota_keeps_its_start(tier, quota):
    with (engine := Engine()).connect(quota=quota * SLOT) as connector:
        saved = engine.save(connector, chain(12))
        assert (saved.blocks, saved.reason, engine.load(connector, chain(12)).blocks) == (quota, "full", quota)


def test_the_quota_holds_on_the_disk_whoever_writes_the_blocks_back(cli, store):
    with (engine := Engine()).connect(namespace="elected") as other:
        engine.save(other, chain(1))
        flood(prompts=20, quota=32 * SLOT, eviction="lru")
    assert all(12 <= by_tenant(cli, tier)["default", "none"] <= 32 for tier in SIZES)
    check_arena(store["dram"])


def test_a_lowered_quota_takes_effect_at_the_next_save(cli, tier):
    flood(prompts=8)
    put(chain(4, 99), quota=16 * SLOT, eviction="lru")
    assert by_tenant(cli, tier).total() <= 16


@pytest.mark.parametrize("variable", ["KVC_QUOTA", "KVC_SALT_QUOTA"])
@pytest.mark.parametrize("text", ["101%", "-1", "half", "%", "5%g"])
def test_a_wrong_quota_is_refused(variable, text, monkeypatch):
    monkeypatch.setenv(variable, text)
    with pytest.raises(kvc.ConfigError, match=rf"{variable}.*percentage"):
        Engine().connect()


def test_stats_shows_the_largest_tenants_by_digest(cli):
    with (engine := Engine()).connect(LLAMA, namespace=NASTY) as connector:
        for number in range(1, 26):
            engine.save(connector, chain(number, salt=f"secret {number}"))
    shown = cli("stats").out
    assert digest("secret 25") in shown and digest("secret 5") not in shown and "5 smaller tenants" in shown
    assert "secret" not in shown and "\x1b" not in shown
    assert by_tenant(cli, "disk", "bytes")[NASTY, digest("secret 3")] == 3 * SLOT


def test_salts_add_no_series_to_the_metrics():
    with (engine := Engine()).connect() as connector:
        for number in range(30):
            engine.save(connector, chain(1, salt=f"secret {number}"))
        scraped = generate_latest(connector.metrics).decode()
    assert "kvconnector_" in scraped and "secret" not in scraped and digest("secret 1") not in scraped
