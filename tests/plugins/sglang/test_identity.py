"""The identity covers the files that SGLang loads, and nothing waits for it."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_context

import kvconnector as kvc
from kvconnector.keys.weights import file_digests
from kvconnector_sglang.identity import Served
from tests.plugins.sglang.harness import save_model, serving, tokens
from tests.plugins.sglang.test_keys import PROMPT, flush, hits, update, write  # noqa: F401
from tests.support import eventually

SHARD, INDEX = "model-00001-of-00001.safetensors", "model.safetensors.index.json"


def save(path, changed=False):
    """Write 16 KiB of weights. `changed` alters one value, in a place that no sample covers."""
    weights = torch.zeros(4096)
    weights[500] = changed
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.name == INDEX:
        path.write_text(json.dumps({"weight_map": {"w": SHARD}}))
    else:
        (save_file if path.suffix == ".safetensors" else torch.save)({path.name: weights}, path)


def identity(model, **options):
    """Give the full digests, which decide the keys that pages are written under."""
    with get_context().override_server_args(device="cpu", model_path=str(model), **options):
        found = Served.at_launch().identity(None)
    return found.weights.partition("+sampled")[0], found.config


def counted(folder, names, **options):
    """Return the files in which one changed value changes the identity."""
    for name in names:
        save(folder / name)
    before, found = identity(folder, **options), set()
    for name in set(names) - {INDEX}:
        save(folder / name, changed=True)
        found |= {name} if identity(folder, **options) != before else set()
        save(folder / name)
    return found


@pytest.mark.parametrize(
    ("load_format", "names"),
    [
        ("auto", ["model.safetensors", "pytorch_model.bin", "model.pt"]),
        ("auto", ["weights.bin", "model.pt", "training_args.bin"]),
        ("auto", [SHARD, INDEX, "model.safetensors", "consolidated.safetensors"]),
        ("auto", ["model.safetensors", "consolidated.safetensors"]),
        ("pt", ["model.safetensors", "weights.pt", "optimizer.pt"]),
        ("npcache", ["model.safetensors", "pytorch_model.bin"]),
        ("mistral", [SHARD, INDEX, "consolidated.safetensors"]),
        ("safetensors", ["model.safetensors", "pytorch_model.bin"]),
    ],
    ids=str,
)
def test_the_files_that_count_are_those_that_sglangs_loader_picks(tmp_path, load_format, names):
    found = counted(tmp_path / "m", names, load_format=load_format)
    with get_context().override_server_args(device="cpu", model_path=str(tmp_path / "m")):
        picked = DefaultModelLoader(LoadConfig(load_format))._prepare_weights(str(tmp_path / "m"), None, True)[1]
    assert found == {Path(path).name for path in picked}


@pytest.mark.parametrize(
    ("options", "loaded", "others"),
    [
        ({}, [SHARD, "mtp.safetensors", "vision_encoder/model.safetensors"], [INDEX, "flashindexer/a.safetensors"]),
        ({}, ["weights.bin", "trie_output_head.safetensors"], []),
        ({"enable_flashindexer": True}, ["model.safetensors", "flashindexer/a.safetensors"], []),
        ({"load_format": "bitsandbytes"}, [SHARD, "model.safetensors"], [INDEX]),
        (
            {
                "load_format": "sharded_state",
                "model_loader_extra_config": '{"pattern": "model{rank}-{part}.safetensors"}',
            },
            ["model0-0.safetensors", "model1-0.safetensors"],
            ["model.safetensors"],
        ),
    ],
    ids=["side files", "beam search head", "flashindexer", "bitsandbytes", "sharded_state"],
)
def test_files_that_other_loaders_and_a_models_own_code_read_count_too(tmp_path, options, loaded, others):
    assert counted(tmp_path / "m", loaded + others, **options) == set(loaded)


def test_npcache_goes_by_its_arrays_once_it_has_made_them(tmp_path):
    save(tmp_path / "m/np/w")
    (tmp_path / "m/np/weight_names.json").write_text('["w"]')
    assert counted(tmp_path / "m", ["pytorch_model.bin", "np/w"], load_format="npcache") == {"np/w"}


def with_part(what, folder):
    return {
        "target": {},
        "adapter": {"lora_paths": [LoRARef(lora_name="name", lora_path=str(folder))]},
        "draft": {"speculative_draft_model_path": str(folder)},
    }[what]


@pytest.mark.parametrize("what", ["target", "adapter", "draft"])
def test_pages_stored_under_sampled_digests_hit_and_one_changed_value_misses(model, tmp_path, monkeypatch, what):
    file = Path(model if what == "target" else tmp_path / what, "model.safetensors")
    options = with_part(what, file.parent)
    save(file)
    with monkeypatch.context() as release:
        release.setenv("KVC_FINGERPRINT", "sampled")
        write(model, options=options)
    assert hits(model, options=options) == 4
    save(file, changed=True)
    assert hits(model, options=options) == 0


def snapshot(cache):
    repository, commit = cache / "models--someone--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    return repository / "snapshots" / commit


def test_weights_in_the_download_dir_go_with_the_configuration_in_the_hubs_cache(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    options = {"download_dir": str(tmp_path / "downloads")}
    with pytest.raises(ValueError, match="neither a folder nor a model that SGLang has downloaded"):
        identity("someone/tiny", **options)
    shutil.copy(Path(model, "model.safetensors"), snapshot(tmp_path / "downloads"))
    save_model(snapshot(tmp_path / "hub"), seed=1)
    assert identity("someone/tiny", **options) == identity(model) != identity("someone/tiny")


def test_the_configuration_is_the_hub_caches_even_if_the_download_dir_has_one(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HOME", str(tmp_path))
    downloaded, read = Path(save_model(snapshot(tmp_path / "downloads"))), snapshot(tmp_path / "hub") / "config.json"
    (downloaded / "hf_quant_config.json").write_text("{}")
    found = []
    for theta in (None, 1e4, 5e5):
        read.write_text(json.dumps({"model_type": "llama"} | ({"rope_theta": theta} if theta else {})))
        found.append(identity("someone/tiny", download_dir="~/downloads"))
    assert found[0] == identity(downloaded)
    assert len(set(found)) == 3


def test_an_update_from_a_hub_id_takes_the_hub_caches_copy(model, update, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    save_model(snapshot(tmp_path / "downloads"))
    save_model(snapshot(tmp_path / "hub"), seed=1)
    with serving(model, options={"download_dir": str(tmp_path / "downloads")}) as rank:
        assert rank.backup(PROMPT) == 4
        assert update.from_disk("someone/tiny")
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 4)


@pytest.mark.parametrize(
    ("load_format", "loaded"), [("mistral", "consolidated.safetensors"), ("auto", "pytorch_model.bin")]
)
def test_a_snapshot_may_have_the_index_of_a_format_that_was_not_downloaded(tmp_path, monkeypatch, load_format, loaded):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = snapshot(tmp_path / "hub")
    assert counted(folder, [loaded, INDEX], load_format=load_format) == {loaded}
    assert identity("someone/tiny", load_format=load_format) == identity(folder, load_format=load_format)


def test_a_gguf_file_counts_and_its_neighbours_do_not(tmp_path):
    found = []
    for name, changed in (("q4.gguf", False), ("q8.gguf", False), ("q8.gguf", True), ("q4.gguf", True)):
        (tmp_path / name).write_bytes(b"GGUF" + bytes([changed]))
        found.append(identity(tmp_path / "q4.gguf", load_format="gguf"))
    assert found[0] == found[1] == found[2] != found[3]


@pytest.mark.parametrize(("modules", "differ"), [("all-linear", True), (["k_proj"], False)])
def test_the_servers_lora_modules_count_where_they_decide_what_an_adapter_changes(model, tmp_path, modules, differ):
    options = with_part("adapter", save_model(tmp_path / "adapter"))
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"target_modules": modules}))
    one, both = (identity(model, lora_target_modules=given, **options) for given in ({"k_proj"}, {"k_proj", "v_proj"}))
    assert (one != both) == differ


def test_with_modelscope_an_id_stands_for_modelscopes_copy(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    save_model(snapshot(tmp_path / "hub"), seed=1)
    shutil.copytree(model, tmp_path / "modelscope/models/someone--tiny/snapshots/master")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "1")
    assert identity(model, **with_part("adapter", "someone/tiny")) == identity(model, **with_part("adapter", model))


@pytest.fixture
def digest_may_finish(monkeypatch):
    """Has every checkpoint read in the background, as a large one is, and only once the given event is set."""
    event, run = threading.Event(), file_digests.Task.run
    monkeypatch.setattr("kvconnector.keys.weights.weight_digest.SMALL_BYTES", 0)
    monkeypatch.setattr("kvconnector.keys.identity._AWAITED_BYTES", 0)
    monkeypatch.setattr(file_digests.Task, "run", lambda task: event.wait() and run(task))
    yield event
    event.set()


def test_the_server_starts_and_misses_until_the_digests_are_known(model, tmp_path, digest_may_finish):
    other = save_model(tmp_path / "other", seed=1)
    with serving(model, options=with_part("adapter", other) | with_part("draft", other)) as rank:
        assert (rank.backup(PROMPT), rank.prefetch(PROMPT)) == (0, 0)
        digest_may_finish.set()
        eventually(lambda: rank.backup(PROMPT) == 4)
        assert rank.prefetch(PROMPT) == 4


def test_a_checkpoint_that_sglang_will_delete_is_read_before_the_launch_ends(model, digest_may_finish, monkeypatch):
    wait = kvc.ModelIdentity.wait

    def finish_if_awaited(identity, timeout=None):
        if timeout is None:
            digest_may_finish.set()
        return wait(identity, timeout)

    monkeypatch.setattr(kvc.ModelIdentity, "wait", finish_if_awaited)
    with serving(model, options={"delete_ckpt_after_loading": True}) as rank:
        shutil.rmtree(model)
        assert (rank.backup(PROMPT), rank.prefetch(PROMPT)) == (4, 4)


def test_an_update_waits_neither_for_its_own_digest_nor_for_that_of_the_files_it_replaced(
    model,
    update,  # noqa: F811
    digest_may_finish,
):
    with serving(model) as rank:
        assert update.from_disk(save_model(model, seed=1))
        flush(rank)
        assert rank.backup(PROMPT) == 0
        digest_may_finish.set()
        eventually(lambda: rank.backup(PROMPT) == 4)
    with serving(model) as restarted:
        assert restarted.prefetch(tokens(5)) == 4
