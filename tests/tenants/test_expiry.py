"""KVC_MAX_AGE across tiers, and the removal of what has expired. suite.py has what holds within each backend."""

import pytest

import kvconnector as kvc
from kvconnector.settings import Settings
from tests.cli import LLAMA, held, put
from tests.format.cases import key_value_store
from tests.local import check_arena
from tests.support import Engine, chain, eventually
from tests.tenants import HOUR, KEYS, by_tenant, content_of, traces

DRAM, DISK, PACKS = {"disk_size": 0}, {"dram_size": 0}, {"backend": "packs"}


@pytest.fixture(autouse=True)
def two_hours(store, monkeypatch):
    monkeypatch.setenv("KVC_MAX_AGE", "2h")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("90", 90), ("30m", 1800), (" 12H ", 43200), ("1.5d", 129600), ("7 d", 604800)]
)
def test_an_age_has_a_unit(text, seconds):
    assert Settings.load(max_age=text).max_age == seconds


@pytest.mark.parametrize("text", ["0", "-1h", "1w", "1h30m", "nan", "1e3", "99999999d", "h"])
def test_a_wrong_age_is_refused_with_examples(text, monkeypatch):
    monkeypatch.setenv("KVC_MAX_AGE", text)
    with pytest.raises(kvc.ConfigError, match=r"KVC_MAX_AGE.*90s"):
        Engine().connect()


@pytest.mark.parametrize("keys", [[], KEYS[:1]], ids=["plain", "encrypted"])
@pytest.mark.parametrize("verb", ["load", "prefetch"])
@pytest.mark.parametrize(("source", "copies"), [(DISK, [DRAM]), (PACKS, [DRAM, DISK])], ids=["disk", "packs"])
def test_a_copy_to_a_nearer_tier_is_as_old_as_its_source(far, later, use_keys, source, copies, verb, keys):
    use_keys(*keys)
    put(chain(4), **source)
    later(1.5 * HOUR)
    with (engine := Engine()).connect(LLAMA, backend="local,packs") as connector:
        engine.load(connector, chain(4)) if verb == "load" else connector.prefetch(chain(4))
        eventually(lambda: connector.locate_async(chain(4)).result().by_tier == {"dram": 4})
    assert [held(chain(4), **tier) for tier in copies] == [4] * len(copies)
    later(HOUR)
    assert [held(chain(4), **tier) for tier in (DRAM, DISK, PACKS)] == [0, 0, 0]


def test_a_copy_from_a_store_without_times_of_its_own_is_as_old_as_its_source(later):
    with key_value_store({}, "values"):
        put(chain(4), backend="values")
        later(1.5 * HOUR)
        assert (held(chain(4), backend="local,values"), held(chain(4))) == (4, 4)
        later(HOUR)
        assert held(chain(4), backend="local,values") == 0


def test_a_copy_to_a_further_tier_is_as_old_as_its_source(far, later):
    put(chain(4), **DRAM)
    later(1.5 * HOUR)
    assert held(chain(4)) == 4  # which writes back what the disk lacks
    with (engine := Engine()).connect(LLAMA, backend="local,packs") as connector:
        engine.load(connector, chain(4))
        engine.save(connector, chain(5), 4)
    assert [held(chain(4), **tier) for tier in (DISK, PACKS)] == [4, 4]
    later(HOUR)
    assert [held(chain(4), **tier) for tier in (DRAM, DISK, PACKS)] == [0, 0, 0]


def test_a_running_engine_destroys_its_expired_blocks_unasked(store, later, monkeypatch):
    monkeypatch.setattr("kvconnector.local.expiry._LONGEST_PAUSE", 0.05)
    put(chain(5, 2), namespace="keeps all", max_age=" ")
    put(chain(4))
    later(1.5 * HOUR)
    put(chain(3, 1))
    with Engine().connect():
        later(HOUR)
        eventually(lambda: not traces(content_of(*store.values()), chain(4)))
    for tier in (DRAM, DISK):
        assert (held(chain(3, 1), **tier), held(chain(5, 2), namespace="keeps all", max_age=" ", **tier)) == (3, 5)
    check_arena(store["dram"])


def test_explain_does_not_count_expired_blocks(cli, later):
    put(chain(2))
    later(1.5 * HOUR)
    put(chain(4))
    assert "64 of 64 tokens stored" in cli("explain", "llama", "--token-ids", [*range(64)]).out
    later(HOUR)
    assert " 0 of 64 tokens stored" in cli("explain", "llama", "--token-ids", [*range(64)]).out


def test_expire_needs_a_limit_and_makes_no_store(cli, store, monkeypatch):
    assert "Removed nothing" in cli("expire").out and not content_of(*store.values())
    assert cli("expire", "--max-age", "").fails_with("--max-age is empty")
    assert cli("expire", "--max-age", "soon").fails_with("90s")
    monkeypatch.delenv("KVC_MAX_AGE")
    assert cli("expire").fails_with("KVC_MAX_AGE", "--max-age")


@pytest.mark.parametrize("cause", ["quota", "larger block", "resize"])
def test_blocks_that_were_evicted_into_free_space_do_not_outlast_the_limit(cli, store, cause):
    put(prefix := chain(250), engine=Engine(250), dram_size="4m", **DRAM)
    if cause == "quota":
        put(chain(1, 1), quota="1m", **DRAM)
    elif cause == "larger block":
        put(chain(1, 1), engine=Engine(1, 1, 1_200_000), namespace="other", **DRAM)
    else:
        assert cli("resize", "--dram", "1500k").status == 0
    assert traces(content_of(store["dram"]), prefix) <= by_tenant(cli, "dram")["default", "none"] < 200
