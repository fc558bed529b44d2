"""The key-based store's conventions, and what tells its blocks apart."""

import os
import sys
from unittest import mock

import numpy as np
import pytest

import kvconnector as kvc
import kvconnector_mooncake
from kvconnector_fastdeploy.keys import KeyStore
from kvconnector_fastdeploy.shapes import BlockShape
from tests.plugins.fastdeploy.engine import damage, options, save_model

KINDS = ("key", "value", "key_scale", "value_scale")
SIZES = (768, 768, 192, 192)  # of 3 layers, 2 heads and 16 tokens, with 8 values of fp8 or one scale of bfloat16
SLOTS = 32


class Staged:
    """A store with its buffers. `command` is the transfer process's command line."""

    def __init__(self, command, rank=0, sizes=SIZES):
        sys.argv[1:] = command
        self.store, self.kinds = KeyStore(tp_rank=rank), KINDS[: len(sizes)]
        self.allocate(sizes)

    def allocate(self, sizes=SIZES):
        buffers = [np.random.default_rng().integers(0, 256, (2, SLOTS, size), np.uint8) for size in sizes[::2]]
        for buffer in buffers:
            self.store.register_buffer(buffer.ctypes.data, buffer.nbytes)
        self.slots = dict(zip(self.kinds, [half for buffer in buffers for half in buffer], strict=True))

    def keys(self, count, version=""):
        return [[f"prefix{version}_{block:064x}_0_{kind}" for block in range(count)] for kind in self.kinds]

    def batch(self, count, slots=None):
        rows = [self.slots[kind][slot] for kind in self.kinds for slot in slots or range(count)]
        return {
            "keys": [key for keys in self.keys(count) for key in keys],
            "target_locations": [row.ctypes.data for row in rows],
            "target_sizes": [row.nbytes for row in rows],
        }

    def query(self, count, version=""):
        return self.store.query(*[*self.keys(count, version), None, None][:4], 30.0)


@pytest.fixture
def staged(model):
    made = []

    def make(rank=0, command=None, sizes=None, **changes):
        changes = {"cache_dtype": "block_wise_fp8", **changes}
        layers = changes.get("num_layers", 3) + ("mtp" in changes.get("speculative_config", ""))
        usual = {"block_wise_fp8": SIZES, "uint8": [256 * layers] * 2, "bfloat16": [512 * layers] * 2}
        sizes = sizes or usual[changes["cache_dtype"]]
        made.append(Staged(options(model, **changes) if command is None else command, rank, sizes))
        return made[-1]

    yield make
    for each in made:
        each.store.close()


def results(blocks, of):
    return [size if block < blocks else -1 for size in SIZES for block in range(of)]


def test_calls_give_zeros_sizes_and_ones_as_fastdeploy_expects(staged):
    one = staged()
    assert one.store.batch_set(**one.batch(3)) == [0] * 12
    assert (one.query(5), one.query(0), one.query(5, "RL-STEP12")) == (3, 0, 0)
    assert one.store.batch_get(**one.batch(5)) == results(3, 5)
    keys = [*reversed(one.keys(4)[3]), "not a key", "_key"]
    assert one.store.exists(keys) == dict(zip(keys, [0, 1, 1, 1, 0, 0], strict=True))


def test_blocks_may_lie_in_any_slots(staged):
    writer, reader = staged(), staged()
    assert writer.store.batch_set(**writer.batch(4, [7, 8, 2, 31])) == [0] * 16
    assert reader.store.batch_get(**reader.batch(4, [5, 0, 1, 2])) == results(4, 4)
    for kind in KINDS:
        assert np.array_equal(reader.slots[kind][[5, 0, 1, 2]], writer.slots[kind][[7, 8, 2, 31]])


def test_buffers_that_are_allocated_anew_are_followed_once_they_are_registered(staged):
    one = staged()
    one.store.batch_set(**one.batch(3))
    old = one.slots
    one.allocate()
    assert one.store.batch_get(**one.batch(3)) == results(3, 3)
    assert all(np.array_equal(one.slots[kind][:3], old[kind][:3]) for kind in KINDS)


def test_slots_for_float32_scales_are_refused_and_blocks_stored_from_them_miss(staged):
    doubled = (768, 768, 384, 384)
    with pytest.raises(kvc.ConfigError, match=r"slots of 384 bytes.* and 192 of scales"):
        staged(sizes=doubled)
    with mock.patch.object(BlockShape, "check_slot"):
        unchecked = staged(sizes=doubled)
    assert unchecked.store.batch_set(**unchecked.batch(3)) == [0] * 12
    assert (unchecked.query(3), staged().query(3)) == (3, 0)


DENSE = {"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 64}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (DENSE, {}),
        (DENSE | {"hidden_size": 1024, "head_dim": 8}, {}),
        ({"text_config": DENSE | {"num_hidden_layers": 9}, "num_hidden_layers": 3}, {}),
        (DENSE | {"num_hidden_layers": 4, "remove_tail_layer": True}, {}),
        (DENSE | {"hidden_size": 128}, {"mp_num": 8, "shape": "64,1,16,16"}),
        (DENSE | {"head_dim": 16}, {"cache_dtype": "uint8"}),
        (DENSE, {"speculative_config": '{"method": "mtp", "num_extra_cache_layer": 1}'}),
        (DENSE, {"shape": "64,16,2,8", "max_model_len": 64}),
    ],
    ids=["implied", "head_dim", "nested", "tail", "replicated", "int4", "draft", "tokens first"],
)
def test_the_shapes_of_real_models_are_accepted(staged, model, config, changes):
    save_model(model, **config)
    one = staged(**{"cache_dtype": "bfloat16", **changes})
    assert (one.store.batch_set(**one.batch(2)), one.query(2)) == ([0] * 4, 2)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (DENSE, {"num_layers": 2}, "has 3 layers"),
        ({"text_config": DENSE}, {"mp_num": 1}, "4 KV heads of width 8"),
        (DENSE | {"head_dim": 16}, {}, "2 KV heads of width 16"),
        (DENSE, {"shape": "64,2,16"}, "FD_KVC_BLOCK_SIZE"),
        (DENSE, {"sizes": [768, 768]}, "slots of 768 bytes"),
        (DENSE, {"speculative_config": '{"method": "mtp"}', "sizes": [1536, 1536]}, "a block of 4 layers"),
    ],
    ids=["layers", "heads", "width", "axes", "slot", "draft"],
)
def test_a_size_that_is_not_the_models_is_refused(staged, model, config, changes, message):
    save_model(model, **config)
    with pytest.raises(kvc.ConfigError, match=message):
        staged(**{"cache_dtype": "bfloat16", **changes})


def test_a_corrupt_scale_fails_all_four_objects_of_its_block(staged, store):
    writer, reader = staged(), staged()
    writer.store.batch_set(**writer.batch(5))
    damage(store, writer.slots["value_scale"][2])
    assert reader.store.batch_get(**reader.batch(5)) == results(2, 5)
    assert reader.query(5) == 2


@pytest.mark.parametrize("fault", ["shorter", "longer", "outside", "across the end", "wrong key"])
def test_an_object_of_another_size_or_place_is_an_error_and_is_not_touched(staged, fault):
    writer, reader, outside = staged(), staged(), np.zeros(SIZES[3], np.uint8)
    writer.store.batch_set(**writer.batch(3))
    batch, before = reader.batch(3), reader.slots["key"][1].copy()
    field, value = {
        "shorter": ("target_sizes", SIZES[3] - 1),
        "longer": ("target_sizes", SIZES[3] + 1),
        "outside": ("target_locations", outside.ctypes.data),
        "across the end": ("target_locations", reader.slots["value_scale"][-1].ctypes.data + 1),
        "wrong key": ("keys", "something else"),
    }[fault]
    batch[field][10] = value
    assert reader.store.batch_get(**batch) == results(1, 3)
    assert reader.store.batch_set(**batch) == [0, -1, -1] * 4
    assert np.array_equal(reader.slots["key"][1], before)
    assert not outside.any()


@pytest.mark.parametrize("lists", [([], [], []), (["k"], [1, 2], [3])])
def test_empty_or_unequal_lists_raise_as_they_do_in_fastdeploy(staged, lists):
    one = staged()
    for call in (one.store.batch_get, one.store.batch_set):
        with pytest.raises(ValueError, match="equally long"):
            call(*lists)


def test_query_never_raises(staged):
    one = staged()
    one.store.batch_set(**one.batch(3))
    keys = one.keys(3)
    twice = [kind + kind for kind in keys]
    for arguments in ((None, None), ([7], [8]), keys[:2], [keys[0], keys[1][:2], *keys[2:]], twice, ()):
        assert one.store.query(*arguments) == 0
    one.store.close()
    assert one.query(3) == 0


def test_a_dead_store_gives_misses_and_error_codes(staged, monkeypatch):
    with kvconnector_mooncake.throwaway_cluster("256MB") as cluster:
        for name, value in {**cluster.environment, "KVC_BACKEND": "mooncake"}.items():
            monkeypatch.setenv(name, value)
        one = staged()
        assert one.store.batch_set(**one.batch(2)) == [0] * 8
        for process in (cluster.master, cluster.holder):
            process.kill()
            process.wait()
        assert one.query(2) == 0
        assert one.store.batch_get(**one.batch(2)) == one.store.batch_set(**one.batch(2)) == [-1] * 8


def test_clear_stays_inside_the_namespace(staged):
    other = staged()
    os.environ["KVC_NAMESPACE"] = "ours"
    ours = staged()
    for each in (other, ours):
        each.store.batch_set(**each.batch(3))
    assert ours.store.clear() is True
    assert (ours.query(3), other.query(3)) == (0, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"cache_dtype": "uint8"},
        {"default_dtype": "float16"},
        {"mp_num": 4},
        {"rank": 1},
        {"shape": "64,4,16,4"},
        {"speculative_config": '{"method": "mtp"}'},
        "weights",
        "quantization",
        "scales",
    ],
    ids=str,
)
def test_the_same_keys_miss_when_anything_that_they_leave_out_differs(staged, model, change):
    writer = staged(cache_dtype="bfloat16")
    writer.store.batch_set(**writer.batch(3))
    assert staged(cache_dtype="bfloat16", shape="999,2,16,8").query(3) == 3
    if change == "weights":
        save_model(model, seed=1)
    elif change == "quantization":
        os.environ["FD_KVC_QUANTIZATION"] = "wint4"
    elif change == "scales":
        (model / "kv_cache_scale.json").write_text("{}")
    assert staged(**{"cache_dtype": "bfloat16", **(change if isinstance(change, dict) else {})}).query(3) == 0


def test_what_the_command_line_lacks_is_asked_for_by_variable(staged, model):
    del os.environ["FD_KVC_QUANTIZATION"]
    with pytest.raises(kvc.ConfigError, match=r"Set FD_KVC_QUANTIZATION to [^;]*$"):
        staged()
    facts = {"MODEL_PATH": model, "QUANTIZATION": "none", "CACHE_DTYPE": "block_wise_fp8", "TP_SIZE": 1}
    facts |= {"BLOCK_SIZE": 16, "MAX_MODEL_LEN": 500}
    with pytest.raises(kvc.ConfigError, match=".*".join(f"FD_KVC_{name}" for name in facts)):
        staged(command=[])
    os.environ.update({f"FD_KVC_{name}": str(value) for name, value in facts.items()})
    with pytest.raises(kvc.ConfigError, match="size of a block_wise_fp8 block's scales"):
        staged(command=[])
    save_model(model, num_hidden_layers=3, num_key_value_heads=2, head_dim=8)
    one = staged(command=[])
    one.store.batch_set(**one.batch(3))
    assert one.query(3) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_cache_shape": ""}, "K and V of one shape"),
        ({"model_path": "baidu/not-downloaded"}, "is not a folder"),
        ({"max_model_len": 100}, "equal slots"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_at_the_start(staged, change, message):
    with pytest.raises(ValueError, match=message):
        staged(**change)
