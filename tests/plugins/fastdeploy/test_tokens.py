"""The token-based store's conventions, and the AS_* variables."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector_fastdeploy import tensors
from kvconnector_fastdeploy.tokens import TokenStore
from tests.plugins.fastdeploy.engine import BLOCK, damage, options, save_model, tokens

LAYERS, BYTES = 2, 256


class Layered:
    def __init__(self, model, shape=f"300,1,{BLOCK},8", **changes):
        sys.argv[1:] = options(model, num_layers=LAYERS, shape=shape)
        given = {"namespace": "model", "layer_num": LAYERS, "block_token_size": BLOCK}
        self.store = TokenStore(**given | {"bytes_per_shard_layer_per_block": BYTES} | changes)
        self.allocate()

    def allocate(self):
        self.memory = np.random.default_rng().integers(0, 256, (2, LAYERS, 300, BYTES), np.uint8)
        self.caches = [[self.tensor(layer) for layer in half] for half in self.memory]

    @staticmethod
    def tensor(array):
        return SimpleNamespace(data_ptr=lambda: array.ctypes.data, shape=array.shape, element_size=lambda: 1)

    def write(self, end, start=0, timeout=30.0):
        return self.store.write("task", *self.caches, tokens(end), list(range(start, end)), start, timeout)

    def read(self, end, start=0):
        return self.store.read("task", *self.caches, tokens(end), list(range(start, end + 1)), start, 30.0)

    def query(self, end, start=0):
        return self.store.query("task", tokens(end), start, 10.0)


@pytest.fixture
def layered(model):
    made = []

    def make(**changes):
        made.append(Layered(model, **changes))
        return made[-1]

    yield make
    for each in made:
        each.store.close()


@pytest.fixture
def saves(monkeypatch):
    """Records the start, token count and timeout of each save. The one at `short_at` stores only 40 blocks."""
    seen, save = SimpleNamespace(calls=[], short_at=None), kvc.Connector.save

    def recording(connector, prefix, table, start, *, timeout):
        seen.calls.append((start, len(prefix.token_ids), timeout))
        return save(connector, prefix.head(start + 40) if start == seen.short_at else prefix, table, start)

    monkeypatch.setattr(kvc.Connector, "save", recording)
    return seen


def test_counts_are_from_the_start_index_and_a_partial_block_is_left_alone(layered):
    writer, reader = layered(), layered()
    before = reader.memory.copy()
    assert (writer.write(2), writer.write(6, 2), reader.query(9, 4), reader.read(6, 4)) == (2, 4, 2, 2)
    before[:, :, 4:6] = writer.memory[:, :, 4:6]
    assert np.array_equal(reader.memory, before)


def test_tokens_cut_too_short_never_stand_for_another_tasks(layered):
    one = layered()
    one.write(6)
    one.query(6, 4)
    assert one.store.read("another task", *one.caches, tokens(6)[: 2 * BLOCK], [4, 5], 4, 30.0) == 0
    assert one.store.read("task", *one.caches, tokens(6, 1)[: 2 * BLOCK], [4, 5], 4, 30.0) == 0
    assert one.store.read("task", *one.caches, tokens(6)[: 2 * BLOCK], [4, 5], 4, 30.0) == 2


def test_a_write_never_stores_a_partial_block_under_the_tokens_of_an_earlier_query(layered):
    one = layered()
    one.query(6)
    assert one.store.write("task", *one.caches, tokens(2), [0, 1, 2], 0, 30.0) == 2
    assert one.query(6) == 2


def test_reallocated_caches_are_followed(layered):
    one = layered()
    one.write(3)
    old = one.memory
    one.allocate()
    assert one.read(3) == 3
    assert np.array_equal(one.memory[:, :, :3], old[:, :, :3])


def test_a_paddle_tensor_is_followed_when_it_moves_and_refused_once_it_is_freed(layered):
    import paddle

    one = layered()
    one.write(1)
    one.caches = [[paddle.zeros([4, 1, BLOCK, 8], "float16") for _ in range(LAYERS)] for _ in "KV"]
    assert one.read(1) == 1
    moved = one.caches[1][1]
    paddle.zeros_like(moved)._share_buffer_to(moved)
    assert not moved.numpy().any()
    assert one.read(1) == 1
    assert moved.numpy()[0].tobytes() == one.memory[1, 1, 0].tobytes()
    moved._clear_data()
    with pytest.raises(ValueError, match="freed"):
        one.write(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_num": 3}, "3 layers, but they have 2"),
        ({"block_token_size": 8, "bytes_per_shard_layer_per_block": 128}, "8 tokens, but they have 16"),
        ({"bytes_per_shard_layer_per_block": 128}, "128 bytes of K in each layer, but they have 256"),
        ({"shape": "300,16,1,8", "block_token_size": 1}, "tokens before heads"),
    ],
    ids=str,
)
def test_sizes_that_are_not_the_models_are_refused(layered, model, changes, message):
    save_model(model, num_hidden_layers=2, num_key_value_heads=1, head_dim=8)
    with pytest.raises(kvc.ConfigError, match=message):
        layered(**changes)


def test_bare_pointers_are_taken_to_hold_the_blocks_announced_and_no_more(layered):
    one = layered(shape=f"4,1,{BLOCK},8")
    one.caches = [[SimpleNamespace(data_ptr=layer.data_ptr) for layer in half] for half in one.caches]
    assert one.write(4) == 4
    with pytest.raises(ValueError, match="block id 4"):
        one.write(5)


def test_a_corrupt_block_shortens_the_read(layered, store):
    one = layered()
    one.write(5)
    damage(store, one.memory[1, 1, 3])
    assert one.read(5) == 3


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({}, ("model", "default_pod_prefill_1")),
        ({"AS_NAMESPACE": "team", "AS_POD_NAME": "test_pod"}, ("team", "test_pod_prefill_1")),
        ({"ENABLE_EP_DP_IN_FD": "0"}, ("model", "default_pod")),
    ],
    ids=str,
)
def test_the_attentionstore_sdk_gets_fastdeploys_names_and_index_reports(sdk, layered, monkeypatch, variables, names):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    one = layered(splitwise_role="prefill", dp_id=1, device_id=5)
    assert (one.write(3), one.read(3)) == (3, 3)
    called = {(call.instance.namespace.partition("-")[0], call.instance.pod_name) for call in sdk.calls}
    assert called == {names}
    assert {call.instance.device_id for call in sdk.calls} == {5}
    assert sum(call.verb == "report" for call in sdk.calls) == 2


def test_a_report_of_residency_changes_nothing_stored(layered):
    one = layered()
    one.write(3)
    for resides in (True, False):
        one.store.flush_token_index("task", tokens(3), 0, resides)
        assert one.read(3) == 3


def test_query_never_raises(layered):
    one = layered()
    one.write(3)
    for arguments in (
        (None, 0),
        ([-1] * BLOCK, 0),
        (tokens(3), -1),
        (tokens(3), 9),
        (tokens(3), 0, "soon"),
        ("text", 0),
    ):
        assert one.store.query("task", *arguments) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [("id", "block id 300"), ("layers", "expected 2 layers"), ("size", "128 bytes"), ("device", "xpu:0")],
)
def test_caches_that_do_not_fit_are_refused_before_a_byte_moves(layered, fault, message):
    one = layered()
    one.write(1)
    one.allocate()
    before, (keys, values) = one.memory.copy(), one.caches
    if fault == "size":
        values[1].shape = (600, 128)
    for layer in keys + values if fault == "device" else ():
        layer.device = "xpu:0"
    with pytest.raises(ValueError, match=message):
        one.store.read(
            "task", keys, values[: 1 if fault == "layers" else 2], tokens(1), [300 * (fault == "id")], 0, 30.0
        )
    assert np.array_equal(one.memory, before)


def test_paddles_places_are_named_as_the_core_names_devices():
    from paddle.base import core

    place = core.Place()
    place.set_place(core.CPUPlace())
    assert tensors.device([SimpleNamespace(place=place)]) == "cpu"
    assert hasattr(place, "gpu_device_id")  # a CPU build cannot make a GPU's place
    gpu = SimpleNamespace(is_gpu_place=lambda: True, gpu_device_id=lambda: 3)
    assert tensors.device([SimpleNamespace(place=gpu)]) == "cuda:3"


def test_writes_go_out_in_slices_and_end_at_a_short_one(layered, saves):
    one = layered()
    assert one.write(252, 2) == 250
    assert saves.calls == [(2, 102 * BLOCK, 10), (102, 202 * BLOCK, 10), (202, 252 * BLOCK, 10)]
    saves.short_at = 102
    assert one.write(252, 2) == 140


def test_the_write_variables_are_read_at_each_write(layered, saves):
    one = layered()
    os.environ.update(AS_WRITE_SLICE_BLOCK_NUM="3", AS_WRITE_SLICE_TIMEOUT="2.5")
    assert one.write(5) == 5
    assert saves.calls == [(0, 3 * BLOCK, 2.5), (3, 5 * BLOCK, 2.5)]


@pytest.mark.parametrize(("total", "written"), [("", 2), ("25", 3)])
def test_the_total_timeout_is_checked_before_each_slice(layered, saves, monkeypatch, total, written):
    one = layered()
    os.environ.update(AS_WRITE_SLICE_BLOCK_NUM="1", AS_WRITE_TOTAL_TIMEOUT=total)
    monkeypatch.setattr("kvconnector_fastdeploy.tokens.time", SimpleNamespace(monotonic=lambda: 10 * len(saves.calls)))
    assert one.write(5, timeout=15) == written


@pytest.mark.parametrize(
    ("variables", "arguments", "found"),
    [
        ({}, {"namespace": "other"}, 0),
        ({"AS_NAMESPACE": "other"}, {}, 0),
        ({"AS_NAMESPACE": "model"}, {"namespace": "other"}, 3),
        ({"AS_MODEL_VERSION": "v1"}, {}, 0),
        ({"AS_MODEL_VERSION": "v0"}, {"model_version": "v1"}, 3),
        ({"AS_POD_NAME": "other"}, {"splitwise_role": "decode", "dp_id": 1}, 3),
        ({}, {"shard_id": 1, "shard_num": 2}, 0),
    ],
    ids=str,
)
def test_the_namespace_and_version_variables_override_the_arguments(layered, variables, arguments, found):
    layered().write(3)
    del os.environ["AS_NAMESPACE"], os.environ["AS_MODEL_VERSION"]
    os.environ.update(variables)
    assert layered(**arguments).query(3) == found


@pytest.mark.parametrize(
    "variable",
    ["AS_WRITE_SLICE_BLOCK_NUM=0", "AS_WRITE_TOTAL_TIMEOUT=soon", "FD_AS_ONLY_FLUSH=1", "FD_PD_TRANSFER_VIA_STORAGE=1"],
)
def test_a_variable_that_cannot_be_honoured_stops_the_start(layered, variable):
    name, value = variable.split("=")
    os.environ[name] = value
    with pytest.raises(kvc.ConfigError, match=name):
        layered()


@pytest.mark.parametrize(
    "sign", [{"vision_config": {"depth": 2}}, {"im_patch_id": 0}, {"thinker_config": {"audio_config": {"a": 1}}}, None]
)
def test_a_multimodal_model_is_refused(layered, model, sign):
    save_model(model, vision_config=None, hidden_size=8, rope_scaling={"factor": 2})
    assert layered().write(1) == 1
    save_model(model, **sign or {})
    if not sign:
        (model / "preprocessor_config.json").write_text("{}")
    with pytest.raises(kvc.ConfigError, match="multimodal"):
        layered()


def test_a_new_weights_version_stops_all_transfers_until_a_restart(layered, model):
    (model / "version.yaml").write_text("version: RL-STEP1-1-a")
    one = layered()
    assert one.write(3) == 3
    (model / "version.yaml").write_text("version: RL-STEP2-2-b")
    assert (one.query(3), one.read(3), one.write(3), layered().query(3)) == (0, 0, 0, 0)
