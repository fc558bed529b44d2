"""Expiry, erasure and encryption as every backend must give them. Each backend's tests subclass this."""

import pytest

from kvconnector.backend import Scope
from kvconnector.keyvalue import recall
from kvconnector.testing import faults
from tests.cli import LLAMA, held, put
from tests.support import Engine, chain, eventually
from tests.tenants import HOUR, KEYS, traces

ALICE, BOB = chain(10, salt="alice's secret"), chain(10, salt="bob's secret")


class Retention:
    """A subclass points the environment at an empty store, and has a fixture `content`, which reads all of it."""

    tier: str
    knows_salts = keeps_warm_up = False
    can_expire = can_clear = True
    is_encrypted = True

    def test_a_block_expires_counting_from_when_it_was_computed(self, later, monkeypatch):
        monkeypatch.setenv("KVC_MAX_AGE", "2h")
        with (engine := Engine()).connect() as connector:
            assert engine.save(connector, chain(3)).blocks == 3
            later(1.5 * HOUR)
            assert (engine.load(connector, chain(3)).blocks, engine.save(connector, chain(6)).blocks) == (3, 6)
            later(HOUR)
            assert (connector.lookup(chain(6)), engine.load(connector, chain(6)).reason) == (0, "miss")
            assert engine.load(connector, chain(6), 3).blocks in (0, 3)  # a pack is found through its first block
            assert engine.save(connector, chain(6)).blocks == 6
            assert (connector.lookup(chain(7)), engine.load(connector, chain(7)).blocks) == (6, 6)
            later(1.5 * HOUR)
            assert (connector.lookup(chain(6)), engine.load(connector, chain(6)).blocks) == (3, 3)

    def test_a_limit_that_is_set_later_covers_the_blocks_from_before(self, later):
        put(chain(3))
        later(2 * HOUR)
        assert (held(chain(3)), held(chain(3), max_age="1h")) == (3, 0)

    @pytest.mark.parametrize("keys", [[], KEYS[:1]], ids=["plain", "encrypted"])
    def test_expire_removes_only_the_old_blocks_of_its_namespace(self, cli, content, later, use_keys, keys):
        use_keys(*keys)
        put(chain(3), max_age="100d")
        put(chain(2, 2), max_age="100d", namespace="other")
        later(2 * HOUR)
        put(chain(4, 1), max_age="100d")
        outcome = cli("expire", "--max-age", "1h", "--json")
        if not self.can_expire:
            assert outcome.fails_with(self.tier, "was left as it is")
            return
        assert (outcome.status, sum(outcome.json["removed_blocks"].values())) == (0, 3 + self.keeps_warm_up)
        assert [held(chain(3)), held(chain(4, 1), max_age="100d"), held(chain(2, 2), namespace="other")] == [0, 4, 2]
        assert keys or [traces(content(), prefix) for prefix in (chain(3), chain(4, 1))] == [0, 4]

    def test_clear_erases_one_salt_or_names_the_tier_that_cannot(self, cli, content):
        for prefix in (ALICE, BOB, chain(10)):
            put(prefix)
        outcome = cli("clear", "--salt", "alice's secret", "--yes")
        assert b"s secret" not in content() + (outcome.out + outcome.err + cli("stats", "--json").out).encode()
        if self.knows_salts:
            assert outcome.status == 0
            assert [traces(content(), prefix) for prefix in (ALICE, BOB)] == [0, 10]
            assert [held(prefix) for prefix in (ALICE, BOB, chain(10))] == [0, 10, 10]
        else:
            assert outcome.fails_with(self.tier, "cannot find one salt's blocks")
            assert held(BOB) == 10

    def test_a_save_that_is_in_flight_during_a_clear_does_not_bring_its_blocks_back(self, cli, content, monkeypatch):
        monkeypatch.setattr(recall, "PAUSE_SECONDS", 0.05)
        if not self.can_clear:
            assert cli("clear", "--yes").fails_with(self.tier)
            return
        put(BOB)
        with (engine := Engine()).connect(LLAMA) as connector:
            with faults.injected(connector._session._tiers[0].unguarded(), "save", hang := faults.Hang("save")):
                saving = connector.save_async(ALICE, engine.compute(ALICE))
                hang.wait_until_reached()
                try:
                    assert cli("clear", "--yes").status == 0
                finally:
                    hang.release()
                saving.result()
            eventually(lambda: not traces(content(), ALICE))
            assert (connector.lookup(ALICE), traces(content(), BOB)) == (0, 0)
            assert engine.save(connector, ALICE).blocks == 10
        assert held(ALICE) == 10, "a save that began after the clear was taken back"

    def test_an_encrypted_store_shows_neither_blocks_nor_keys(self, cli, content, use_keys):
        use_keys(KEYS[0])
        put(prefix := chain(10))
        stored, keys = content(), Scope("default", LLAMA, None, Engine().cache.layout).stored_keys(prefix.keys)
        assert len(stored) > 10 * 16384 and traces(stored, prefix) == (0 if self.is_encrypted else 10)
        shown = [key for key in (*keys, *prefix.keys) if key in stored or key.hex().encode() in stored]
        assert not (shown and self.is_encrypted) and held(prefix) == 10
        assert "160 of 160 tokens stored" in cli("explain", "llama", "--token-ids", [*range(160)]).out

    def test_a_wrong_key_is_a_miss_that_is_explained_and_harms_nothing(self, cli, use_keys):
        use_keys(KEYS[0])
        put(chain(4))
        for keys in ([KEYS[1]], []) if self.is_encrypted else ():
            use_keys(*keys)
            assert held(chain(4)) == 0
            assert "is not in KVC_ENCRYPTION_KEY_FILE" in cli("explain", "llama", "--token-ids", [*range(64)]).out
        use_keys(KEYS[0])
        assert held(chain(4)) == 4

    def test_blocks_that_were_stored_without_the_key_are_never_loaded(self, use_keys):
        put(chain(4))
        use_keys(KEYS[0])
        assert held(chain(4)) == (0 if self.is_encrypted else 4)

    def test_keys_can_be_rotated_without_a_miss(self, use_keys):
        use_keys(KEYS[0])
        put(chain(3))
        use_keys(KEYS[1], KEYS[0])
        assert held(chain(3)) == 3
        put(chain(6))
        put(chain(4, 1))
        assert held(chain(7)) == 6
        use_keys(KEYS[0], KEYS[1])  # a machine that has the new key, and does not yet write with it
        assert (held(chain(6)), held(chain(4, 1))) == (6, 4)
        use_keys(KEYS[1])
        assert held(chain(4, 1)) == 4
