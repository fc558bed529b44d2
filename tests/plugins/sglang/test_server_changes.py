"""Adapters and weights change in a whole SGLang server, which shares a store with one that ran before it.

A launch is slow, so the tests share one server. Each leaves it with the weights that it was launched with.
"""

import json
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from sglang.srt.utils import init_custom_process_group

from tests.plugins.sglang import tiny_models
from tests.plugins.sglang.server import EXTRA_CONFIG, free_port, launch, serialized
from tests.plugins.sglang.test_identity import snapshot

pytestmark = pytest.mark.timeout(1200)
MISS = (0, 0)


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def attach_again(server):
    server.call("hicache/storage-backend", "DELETE")
    backend = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config_json": EXTRA_CONFIG}
    server.call("hicache/storage-backend", "PUT", **backend)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    # As after SGLang's own download, the snapshot lacks files that the repository has, here even the tokenizer.
    base = tiny_models.llama(snapshot(root / "hub"))
    config = json.loads(Path(base, "config.json").read_text())
    config["notes"] = [f"model.layers.{number}.mlp.experts.gate_proj" for number in range(50_000)]
    assert Path(base, "config.json").write_text(json.dumps(config)) > 1 << 20
    adapters = {name: tiny_models.adapter(root / name, seed) for seed, name in enumerate(["a", "b", "late"])}
    return SimpleNamespace(root=root, base=base, tuned=tiny_models.llama(root / "tuned", seed=1), **adapters)


@pytest.fixture(scope="module")
def start(files):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as dram:
        settings = {"KVC_DRAM_DIR": dram, "KVC_DISK_SIZE": "0", "KVC_TIMEOUT": "120", "KVC_WEIGHTS_VERSION": "run 7"}
        settings |= {"KVC_BACKEND": "local", "KVC_DISK_DIR": str(files.root / "disk")}
        settings["HF_HUB_CACHE"] = str(files.root / "hub")
        flags = ["--lora-paths", f"a={files.a}", f"b={files.b}"]
        yield lambda log, model: launch(files.root / log, model, *flags, **settings)


@pytest.fixture(scope="module")
def earlier(files, start):
    """What the first server, which has its model by a Hub id, has stored for the prompt "shared"."""
    with start("first.log", "someone/tiny") as server:
        answers = {"base": server.compute("shared")}
        server.call("load_lora_adapter", lora_name="late", lora_path=files.late)
        answers |= {name: server.compute("shared", lora_path=name) for name in ("a", "b", "late")}
        server.call("update_weights_from_disk", model_path=files.tuned)
        answers["from disk"] = server.compute("shared")
        with server.update_session():
            server.send_tensors(weights(tiny_models.llama(files.root / "step", seed=2)), weight_version="shared step")
        answers["in memory"] = server.compute("shared")
    assert len({str(answer.output) for answer in answers.values()}) == len(answers)
    return answers


@pytest.fixture(scope="module")
def second(files, start, earlier):
    with start("second.log", shutil.copytree(files.base, files.root / "copy")) as server:
        yield server


@pytest.fixture
def server(second, files):
    yield second
    second.flush()
    second.call("update_weights_from_disk", model_path=files.base)


# Once any update has had a weight_version, every later identity has one. So the tests that give none come first.


def test_a_folder_hits_what_its_hub_id_stored_offline_with_a_large_configuration(server, earlier):
    assert server.ask("shared") == earlier["base"]


def test_each_adapter_hits_its_own_pages_after_a_restart(server, earlier):
    for name in ("a", "b"):
        assert server.recall("shared", lora_path=name) == earlier[name]


def test_an_adapter_that_is_loaded_later_hits_by_its_content(server, files, earlier, tmp_path):
    def load(seed):
        server.call("load_lora_adapter", lora_name="late", lora_path=tiny_models.adapter(tmp_path / "late", seed))

    load(seed=2)
    assert server.recall("shared", lora_path="late") == earlier["late"]
    server.call("unload_lora_adapter", lora_name="late")
    load(seed=9)
    assert server.ask("shared", lora_path="late")[:2] == MISS  # also in SGLang's own cache, which was not flushed
    server.call("unload_lora_adapter", lora_name="late")
    load(seed=2)
    assert server.recall("shared", lora_path="late") == earlier["late"]


@pytest.mark.parametrize(("name", "route"), [("a", "load_lora_adapter"), ("b", "load_lora_adapter_from_tensors")])
def test_other_weights_under_the_name_of_a_launched_adapter_miss(server, files, earlier, name, route):
    path = Path(tiny_models.adapter(files.root / name, seed=7))
    server.call("unload_lora_adapter", lora_name=name)
    if route == "load_lora_adapter":
        server.call(route, lora_name=name, lora_path=str(path))
    else:
        tensors = serialized(load_file(path / "adapter_model.safetensors"))
        config = json.loads((path / "adapter_config.json").read_text())
        server.call(route, lora_name=name, config_dict=config, serialized_named_tensors=tensors)
    reloaded = server.compute("shared", lora_path=name)
    assert server.recall("shared", lora_path=name) == reloaded != earlier[name]


def test_an_update_from_disk_goes_by_the_files_that_it_loaded(server, files, earlier, tmp_path):
    server.ask("shared")
    folder = shutil.copytree(files.tuned, tmp_path / "checkpoint")
    server.call("update_weights_from_disk", model_path=str(folder), flush_cache=False)
    shutil.copy(Path(files.base, "model.safetensors"), folder)  # the trainer has gone on
    assert server.recall("shared") == earlier["from disk"]


def test_attaching_again_remembers_which_files_an_update_loaded(server, files, earlier, tmp_path):
    folder = shutil.copytree(files.tuned, tmp_path / "checkpoint")
    server.call("update_weights_from_disk", model_path=str(folder))
    shutil.copy(Path(files.base, "model.safetensors"), folder)
    attach_again(server)
    assert server.recall("shared") == earlier["from disk"]


def test_an_update_from_files_that_lack_some_weights_is_not_named_by_them(server, files, tmp_path):
    part = shutil.copytree(files.base, tmp_path / "part")
    save_file({"model.norm.weight": weights(files.base)["model.norm.weight"]}, part / "model.safetensors")
    for before in (files.tuned, files.base):
        for folder in (before, part):
            server.call("update_weights_from_disk", model_path=str(folder))
        assert [server.recall("shared")[:2] for _ in range(2)] == [MISS, MISS]
    server.call("update_weights_from_disk", model_path=files.base)
    assert server.recall("shared")[:2] != MISS


def test_after_an_update_without_a_flush_nothing_is_stored_and_one_line_says_so(server, files):
    server.ask("stale")
    server.call("update_weights_from_disk", model_path=files.tuned, flush_cache=False)
    for name in ("not stored", "nor this"):
        assert server.ask(name)[:2] == MISS
    server.compute("not stored")
    (line,) = server.lines("call /flush_cache")
    assert re.fullmatch(r"\[[-\d]+ [:\d]+ \w+\] kvconnector neither loads nor saves, because .*", line)


def test_updates_in_memory_without_a_version_turn_the_store_off_with_one_line(server, files):
    logged = len(server.lines("give each update a weight_version"))
    for folder in (files.tuned, files.base):
        with server.update_session():
            server.send_tensors(weights(folder))
        assert [server.recall("shared")[:2] for _ in range(2)] == [MISS, MISS]
    assert len(server.lines("give each update a weight_version")) == logged + 1


def test_weights_that_the_checker_has_scrambled_are_kept_from_the_store(server):
    server.flush()
    server.call("weights_checker", action="reset_tensors")
    assert server.ask("shared")[:2] == MISS


def test_the_same_named_update_hits_what_another_server_stored(server, files, earlier):
    server.call("update_weights_from_disk", model_path=files.tuned)
    first, *rest = weights(files.root / "step").items()
    warnings = server.lines("kvconnector neither")
    with server.update_session():
        server.send_tensors(dict([first]))
        server.send_tensors(dict(rest), weight_version="shared step")
    assert server.ask("shared") == earlier["in memory"]
    assert server.lines("kvconnector neither") == warnings


def test_a_trainer_that_flushes_before_its_update_and_not_after_it_keeps_the_store(server, files):
    for step, folder in (("1", files.tuned), ("2", files.base)):
        server.call("pause_generation", mode="retract")
        server.flush()
        with server.update_session():
            server.send_tensors(weights(folder), weight_version=step, flush_cache=False)
        server.call("continue_generation")
        assert server.ask("rollout")[:2] == MISS
        on_device = server.ask("rollout")
        assert server.recall("rollout") == (0, on_device.from_device, on_device.output)


def test_what_is_computed_during_a_session_is_not_stored(server, files):
    first, *rest = weights(files.tuned).items()
    server.flush()
    with server.update_session():
        server.send_tensors(dict(rest), weight_version="3")
        server.ask("half updated")
        server.send_tensors(dict([first]), weight_version="3", flush_cache=False)
    assert server.ask("shared")[:2] == MISS
    server.compute("half updated")
    server.compute("shared")


def test_an_update_from_a_trainers_process_group_starts_afresh(server, files):
    before, tensors, port = server.compute("broadcast"), weights(files.tuned), free_port()
    described = {"names": list(tensors), "dtypes": ["bfloat16"] * len(tensors)}
    described["shapes"] = [list(tensor.shape) for tensor in tensors.values()]
    with ThreadPoolExecutor(1) as pool:
        peer = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        joined = pool.submit(server.call, "init_weights_update_group", backend="gloo", **peer)
        group = init_custom_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=0, group_name="weight_update_group"
        )
        joined.result()
        with server.update_session():
            received = pool.submit(server.call, "update_weights_from_distributed", weight_version="4", **described)
            for tensor in tensors.values():
                group.broadcast(tensor, 0).wait()
            received.result()
    after = server.compute("broadcast")
    assert server.recall("broadcast") == after != before


def test_attaching_the_backend_again_does_not_store_the_kv_of_earlier_weights(server, files):
    server.ask("before")
    server.call("update_weights_from_disk", model_path=files.tuned, flush_cache=False)
    attach_again(server)
    server.ask("attached")
    stored = server.compute("attached")
    assert server.recall("attached") == stored
