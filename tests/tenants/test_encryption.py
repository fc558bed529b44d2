"""The key file, and what someone who can write to an encrypted store cannot do. suite.py has the rest."""

import hmac
import sys

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import kvconnector as kvc
from kvconnector.backend import Scope, checksum
from kvconnector.diagnose import near_miss
from kvconnector.keyvalue import objects
from tests.cli import LLAMA, held, put
from tests.format.cases import key_value_store
from tests.local import files, flip
from tests.support import Engine, chain
from tests.tenants import KEYS, content_of, traces

SEALED = 16384 + 52


def mac(key, message):
    return hmac.digest(key, message, "sha256")


def names(prefix, key=KEYS[0]):
    """As docs/format.md derives them."""
    stored = Scope("default", LLAMA, None, Engine().cache.layout).stored_keys(prefix.keys)
    return [mac(mac(bytes.fromhex(key), b"kvconnector names"), each) for each in stored]


@pytest.fixture
def values(use_keys):
    use_keys(KEYS[0])
    with key_value_store(values := {}):
        yield values


def test_a_block_can_be_decrypted_from_the_description_of_the_format(values):
    put(chain(2))
    name = names(chain(2))[1]
    sealed = values[objects.name_prefix("default") + name.hex()][:SEALED]
    cipher = AESGCM(mac(mac(bytes.fromhex(KEYS[0]), b"kvconnector blocks"), name + sealed[-16:]))
    assert cipher.decrypt(bytes(12), sealed[:-36], name) == Engine().kv(chain(2), 1).tobytes()


def test_the_same_block_is_never_encrypted_the_same_way_twice(values):
    put(chain(1))
    (name,) = (name for name in values if len(values[name]) > SEALED)
    first = values.pop(name)
    put(chain(1))
    assert values[name][:32] != first[:32]


FORGERIES = {
    "another block": lambda own, other: other,
    "a flipped bit": lambda own, other: bytes([own[0] ^ 1]) + own[1:],
    "another block's tail": lambda own, other: own[:-36] + other[-36:],
    "a plain block": lambda own, other: Engine().kv(chain(3), 1).tobytes() + own[-52:],
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_planted_block_with_a_right_checksum_never_reaches_the_engine(values, forgery):
    put(chain(3))
    keys = names(chain(3))
    other, own, _ = (objects.name_prefix("default") + key.hex() for key in keys)
    forged = FORGERIES[forgery](values[own][:SEALED], values[other][:SEALED])
    value = bytearray(forged + values[own][SEALED:])
    objects.seal(memoryview(value), checksum(keys[1], forged))
    assert objects.is_intact(own, memoryview(value))
    values[own] = bytes(value)
    with (engine := Engine()).connect(LLAMA) as connector:
        loaded = engine.load(connector, chain(3))
        assert (loaded.blocks, loaded.reason) == (1, "corrupt") and (engine.memory[:, engine.ids[1]] == 0xEE).all()
        assert (engine.save(connector, chain(3)).blocks, engine.load(connector, chain(3)).blocks) == (3, 3)


def test_a_damaged_block_on_the_disk_is_found_even_without_the_key(cli, store, use_keys):
    use_keys(KEYS[0])
    put(chain(3), dram_size=0)
    use_keys()
    assert cli("verify").status == 0
    flip(segment := files(store["disk"], "segment-*")[-1], segment.stat().st_size - 8192)
    assert cli("verify").fails_with("1 bad block")
    use_keys(KEYS[0])
    assert held(chain(3)) == 2


def test_a_process_without_the_key_never_writes_anothers_blocks_to_the_disk(store, use_keys):
    with (engine := Engine()).connect(namespace="plain") as plain:
        engine.save(plain, chain(2, 1))
        use_keys(KEYS[0])
        with engine.connect(LLAMA) as encrypting:
            engine.save(encrypting, chain(8))
            plain.close()
    assert [traces(content_of(store["disk"]), prefix) for prefix in (chain(8), chain(2, 1))] == [0, 2]
    assert held(chain(8), dram_size=0) == 8


def test_the_start_up_log_names_a_wrong_key_and_never_shows_a_key(use_keys, caplog, monkeypatch):
    monkeypatch.setattr(near_miss, "_LONGEST_WAIT", 120)
    near_miss._warn_once.cache_clear()
    use_keys(KEYS[0])
    put(chain(2), dram_size=0)
    use_keys(KEYS[1])
    with caplog.at_level("INFO"):
        assert held(chain(2)) == 0
    assert "which is not in KVC_ENCRYPTION_KEY_FILE" in caplog.text
    assert not any(key[:8] in caplog.text for key in KEYS)


@pytest.mark.parametrize(
    "content",
    [
        f"{KEYS[1]}\r\n{KEYS[0]}".encode(),
        f"{KEYS[0].upper()}\n".encode("utf-8-sig"),
        f"# rotated in May\n\n  {KEYS[0]}\t# the old one\n{KEYS[0]}\n\n".encode(),
    ],
)
def test_a_key_file_may_be_saved_in_any_usual_way(use_keys, content):
    path = use_keys(KEYS[0])
    put(chain(2), dram_size=0)
    path.write_bytes(content)
    assert held(chain(2)) == 2


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([KEYS[0], KEYS[1][:-1]], "line 2 is not a key of 64 hexadecimal digits"),
        ([KEYS[0] + KEYS[1]], "line 1"),
        (["# none"], "has 0 keys"),
        ([f"{number:064x}" for number in range(17)], "has 17 keys"),
    ],
)
def test_a_bad_key_file_stops_the_start_and_is_not_quoted(cli, store, use_keys, lines, cause):
    use_keys(*lines)
    with pytest.raises(kvc.ConfigError, match=cause) as caught:
        Engine().connect()
    assert not any(key[:8] in str(caught.value) for key in KEYS) and not content_of(*store.values())
    assert cli("doctor").fails_with(cause)


def test_a_missing_file_or_package_stops_the_start(use_keys, monkeypatch):
    use_keys(KEYS[0]).unlink()
    with pytest.raises(kvc.ConfigError, match="KVC_ENCRYPTION_KEY_FILE"):
        Engine().connect()
    use_keys(KEYS[0])
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(kvc.ConfigError, match=r"kvconnector\[encryption\]"):
        Engine().connect()


def test_doctor_warns_of_a_key_file_that_everyone_can_read(cli, use_keys):
    path = use_keys(KEYS[0])
    assert "chmod" not in cli("doctor").out
    path.chmod(0o644)
    assert "chmod" in cli("doctor").out


def test_a_process_without_a_key_cannot_take_blocks_out_of_dram(cli, store, far, use_keys):
    use_keys(KEYS[0])
    put(chain(10))
    use_keys()
    with (engine := Engine()).connect(LLAMA, backend="local,packs") as connector:
        assert (connector.lookup(chain(10)), engine.load(connector, chain(10)).blocks) == (0, 0)
        engine.save(connector, chain(11), 10)
    assert cli("pin", "llama", "--token-ids", [*range(160)]).fails_with("no block of this prompt")
    assert "is not in KVC_ENCRYPTION_KEY_FILE" in cli("explain", "llama", "--token-ids", [*range(160)]).out
    assert traces(content_of(store["disk"]) + b"".join(far.objects.values()), chain(10)) == 0
    put(chain(10))  # what it computes itself is its own to store
    assert held(chain(10), disk_size=0) == 10
