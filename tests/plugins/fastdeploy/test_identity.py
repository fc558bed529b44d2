"""The identity covers the files that FastDeploy loads, and nothing waits for it."""

import json
import os
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvconnector.keys.weights import file_digests
from kvconnector_fastdeploy.identity import served_model
from kvconnector_fastdeploy.launch import Launch
from kvconnector_fastdeploy.model_config import media_sign, text_config
from kvconnector_fastdeploy.server import Server
from tests.plugins.fastdeploy.engine import options, save_model
from tests.plugins.fastdeploy.test_keys import staged  # noqa: F401
from tests.plugins.fastdeploy.test_tokens import layered  # noqa: F401
from tests.support import eventually

SHARD, INDEX = "model-00001-of-00001.safetensors", "model.safetensors.index.json"


def save(path, changed=False):
    """Write 16 KiB of weights. `changed` alters one value, in a place that no sample covers."""
    weights = np.zeros(4096, np.float32)
    weights[500] = changed
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.name == INDEX:
        path.write_text(json.dumps({"weight_map": {"w": SHARD}}))
    elif path.suffix == ".safetensors":
        save_file({path.name: weights}, path)
    else:
        path.write_bytes(weights.tobytes())


def identity(folder, **changes):
    """Give the full digests, which decide the keys that blocks are written under."""
    sys.argv[1:] = options(folder, **changes)
    found = served_model(Launch.read())
    return [text.partition("+sampled")[0] for text in found.weights.split()], found.config


def drafting(folder):
    return {"speculative_config": json.dumps({"method": "mtp", "model": str(folder), "num_extra_cache_layer": 1})}


def publish(loader="default_v1", sparse_attention=None):
    Server("mooncake", "", "none", loader, False, False, sparse_attention).publish()


@pytest.mark.parametrize(
    ("how", "loaded", "others"),
    [
        ("usual", ["model.safetensors"], [SHARD, INDEX, ".cache/a/rank0/cache.pdparams"]),
        ("usual", [SHARD, "kv_cache_scale.json"], [INDEX, "consolidated.safetensors"]),
        ("usual", ["model_state.pdparams"], ["model.safetensors", "scheduler.pdparams"]),
        ("usual", ["rank0/model.safetensors", "rank1/a.pdparams", "rank1/kv_cache_scale.json"], ["model.safetensors"]),
        ("old loader", ["model_state.pdparams", "model.safetensors", SHARD], [INDEX]),
        ("load cache", ["model.safetensors", ".cache/a/rank0/cache.pdparams"], []),
        ("sparse attention", ["model.safetensors", "gate.safetensors"], []),
        ("draft", ["mtp/model.pdparams", "mtp/kv_cache_scale.json", "model.safetensors"], ["mtp/model.safetensors"]),
    ],
    ids=str,
)
def test_one_changed_value_counts_in_just_the_files_that_are_loaded(tmp_path, how, loaded, others):
    folder = tmp_path / "m"
    changes = drafting(folder / "mtp") if how == "draft" else {}
    os.environ["FD_ENABLE_MODEL_LOAD_CACHE"] = str(int(how == "load cache"))
    sparse = {"mlp_weight_name": "gate.safetensors"} if how == "sparse attention" else None
    publish("default" if how == "old loader" else "default_v1", sparse)
    for name in loaded + others:
        save(folder / name)
    before, counted = identity(folder, **changes), set()
    for name in {*loaded, *others} - {INDEX}:
        save(folder / name, changed=True)
        counted |= {name} if identity(folder, **changes) != before else set()
        save(folder / name)
    assert counted == set(loaded)


def test_it_matters_which_rank_has_which_weights(tmp_path):
    for folder, changed_rank in (("one", 0), ("other", 1)):
        for rank in range(2):
            save(tmp_path / folder / f"rank{rank}" / "model.safetensors", changed=rank == changed_rank)
    assert identity(tmp_path / "one") != identity(tmp_path / "other")


def test_dummy_weights_and_sparse_attention_never_meet_the_plain_model(model):
    os.environ["KVC_WEIGHTS_VERSION"] = "1"
    found = [identity(model)]
    for server in ({"loader": "dummy"}, {"sparse_attention": {"plas_block_size": 128}}):
        publish(**server)
        assert identity(model) not in found
        found.append(identity(model))


@pytest.mark.parametrize("what", ["target", "draft"])
def test_blocks_stored_under_sampled_digests_hit_and_one_changed_value_misses(model, staged, what):  # noqa: F811
    draft = save_model(model.with_name("draft"))
    file, changes = (model if what == "target" else draft) / "model.safetensors", drafting(draft)
    save(file)
    os.environ["KVC_FINGERPRINT"] = "sampled"
    release = staged(cache_dtype="uint8", **changes)
    assert release.store.batch_set(**release.batch(3)) == [0] * 6
    del os.environ["KVC_FINGERPRINT"]
    upgraded = staged(cache_dtype="uint8", **changes)
    assert (upgraded.query(3), min(upgraded.store.batch_get(**upgraded.batch(3)))) == (3, 1024)
    save(file, changed=True)
    assert staged(cache_dtype="uint8", **changes).query(3) == 0


@pytest.fixture
def digest_may_finish(monkeypatch):
    """Has every checkpoint read in the background, as a large one is, and only once the given event is set."""
    event, run = threading.Event(), file_digests.Task.run
    monkeypatch.setattr("kvconnector.keys.weights.weight_digest.SMALL_BYTES", 0)
    monkeypatch.setattr("kvconnector.keys.identity._AWAITED_BYTES", 0)
    monkeypatch.setattr(file_digests.Task, "run", lambda task: event.wait() and run(task))
    yield event
    event.set()


def test_both_stores_start_and_miss_until_the_digests_are_known(model, staged, layered, digest_may_finish):  # noqa: F811
    keyed, by_tokens = staged(cache_dtype="uint8", **drafting(save_model(model.with_name("draft"), seed=1))), layered()
    assert (keyed.store.batch_set(**keyed.batch(2)), keyed.query(2)) == ([-1] * 4, 0)
    assert (by_tokens.write(2), by_tokens.query(2), by_tokens.read(2)) == (0, 0, 0)
    digest_may_finish.set()
    eventually(lambda: keyed.store.batch_set(**keyed.batch(2)) == [0] * 4 and by_tokens.write(2) == 2)
    assert (keyed.query(2), by_tokens.read(2)) == (2, 2)


def test_a_config_that_lists_every_quantized_module_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": 8, "ignored_layers": ["layer"] * 400_000}))
    assert text_config(tmp_path)["head_dim"] == 8 and media_sign(tmp_path) is None
