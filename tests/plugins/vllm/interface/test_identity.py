"""The model is named by every byte of the files that vLLM loads, and the engine never waits for that name."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import LoadConfig, LoRAConfig, ParallelConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from kvconnector_vllm.common.adapters import AdapterFiles
from kvconnector_vllm.worker import checkpoints
from tests.digests import Reads
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import model_config, prompt

TEXT = prompt(200)
TWO_RANKS = {"parallel": {"tensor_parallel_size": 2}}


def edited(source, folder, file="model.safetensors"):
    """A copy in which one weight differs, where no sample falls."""
    weights = load_file(Path(source, file))
    max(weights.values(), key=torch.numel).view(-1)[300] += 1
    save_file(weights, Path(shutil.copytree(source, folder), file))
    return folder


@pytest.fixture
def reads(monkeypatch):
    reads = Reads(monkeypatch)
    yield reads
    reads.released.set()


def test_one_changed_weight_misses(start, llama, tmp_path):
    start().run(TEXT)
    assert [start(model=edited(llama, tmp_path / "edited")).run(TEXT), start().run(TEXT)] == [0, 192]


def test_blocks_under_the_sampled_digest_are_adopted_by_one_model(start, llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KVC_FINGERPRINT", "sampled")
        start(**TWO_RANKS).run(TEXT[:100])
    other = edited(llama, tmp_path / "edited")
    assert [start(**TWO_RANKS).run(TEXT) for _ in range(2)] == [96, 192]
    assert start(model=other, **TWO_RANKS).run(TEXT) == 0


def test_blocks_of_an_adapter_and_a_draft_are_adopted_too(start, llama, llama_config, tmp_path, monkeypatch):
    save_file(
        {"lora": torch.zeros(9000)}, Path(adapter := models.adapter(tmp_path / "a", 1), "adapter_model.safetensors")
    )
    other = edited(adapter, tmp_path / "b", "adapter_model.safetensors")
    draft = {"target_model_config": llama_config, "target_parallel_config": ParallelConfig()}

    def run(folder):
        speculation = SpeculativeConfig(method="eagle", model=llama, num_speculative_tokens=2, **draft)
        rig = start(lora_config=LoRAConfig(), speculative_config=speculation)
        return rig.run(TEXT, lora_request=LoRARequest("name", 1, str(folder)))

    with monkeypatch.context() as patch:
        patch.setenv("KVC_FINGERPRINT", "sampled")
        run(adapter)
    assert [run(adapter), run(other)] == [192, 0]


def test_the_engine_serves_while_the_digest_is_computed_and_then_hits(reads, start, llama, tmp_path, faults):
    start(**TWO_RANKS).run(TEXT)
    faults.calls.clear()
    reads.hold()
    rig = start(model=shutil.copytree(llama, tmp_path / "copy"), **TWO_RANKS)
    name = rig.add(TEXT)
    rig.until(lambda: name in rig.ended)
    assert rig.cached[name] == 0 and not faults.calls
    reads.released.set()
    rig.drain()
    assert rig.run(TEXT) == 192


def test_a_checkpoint_that_changes_under_the_digest_leaves_the_engine_serving(reads, start, llama, tmp_path):
    reads.hold()
    rig = start(model=shutil.copytree(llama, tmp_path / "copy"))
    assert reads.reached.wait(240)
    models.checkpoint(tmp_path / "copy", seed=1)
    reads.released.set()
    assert [rig.run(TEXT), rig.run(TEXT)] == [0, 0]


def test_a_checkpoint_replaced_after_vllm_loaded_it_shares_nothing(start, llama, tmp_path):
    folder = Path(models.checkpoint(tmp_path / "model", seed=1))

    def replace(config):
        while (folder / "model.safetensors").stat().st_ctime_ns <= int(config.instance_id):
            shutil.copy(Path(llama, "model.safetensors"), folder)

    start().run(TEXT)
    assert [start(model=folder, adjust=replace).run(TEXT), start(model=folder).run(TEXT)] == [0, 192]


@pytest.mark.parametrize("how", ["link", "rename"])
def test_a_folder_that_is_swapped_after_vllm_loaded_it_shares_nothing(start, llama, tmp_path, how):
    current, new = tmp_path / "current", shutil.copytree(llama, tmp_path / "new")
    models.checkpoint(current, seed=1)

    def swap(config):
        config.instance_id += "_dp0"
        while time.time_ns() < int(config.instance_id[:19]) + 20_000_000:  # a tick of the file system's clock
            time.sleep(0.005)
        current.rename(tmp_path / "old")
        current.symlink_to(new) if how == "link" else new.rename(current)

    start().run(TEXT)
    assert [start(model=current, adjust=swap).run(TEXT), start(model=current).run(TEXT)] == [0, 192]


def test_only_the_format_that_vllm_loads_counts(start, llama, tmp_path):
    start().run(TEXT)
    torch.save({"unused": torch.ones(3)}, Path(shutil.copytree(llama, tmp_path / "both"), "pytorch_model.bin"))
    assert start(model=tmp_path / "both").run(TEXT) == 192
    for seed, name in enumerate("aab"):  # PyTorch files under a name that transformers would not look for
        (folder := tmp_path / str(seed)).mkdir()
        shutil.copy(Path(llama, "config.json"), folder)
        (folder / "weights.bin").write_text(name)
    assert [start(model=tmp_path / str(seed)).run(TEXT) for seed in range(3)] == [0, 192, 0]


def test_further_weights_that_a_model_brings_along_count(start, llama, tmp_path, monkeypatch):
    def run(encoder):
        model = torch.nn.Module()
        model.secondary_weights = [DefaultModelLoader.Source(str(encoder), None)]
        monkeypatch.setattr(checkpoints, "running_model", lambda: model)
        return start().run(TEXT)

    assert [run(llama), run(edited(llama, tmp_path / "edited")), run(llama)] == [0, 0, 192]


def test_the_downloaded_copy_is_found_on_the_hub_that_vllm_uses(llama, tmp_path, monkeypatch):
    commit = "0" * 40
    on_hub = shutil.copytree(llama, tmp_path / "downloads/models--a--b/snapshots" / commit)
    (tmp_path / "downloads/models--a--b/refs").mkdir()
    (tmp_path / "downloads/models--a--b/refs/main").write_text(commit)
    on_modelscope = shutil.copytree(llama, tmp_path / "modelscope/models/a--b/snapshots/master")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
    model = model_config(llama)
    model.model = "a/b"
    for uses_modelscope, folder in (("False", on_hub), ("True", on_modelscope)):
        monkeypatch.setenv("VLLM_USE_MODELSCOPE", uses_modelscope)
        (found,) = checkpoints.loaded_by(model, LoadConfig(download_dir=str(tmp_path / "downloads")), None)
        assert found.files == [os.fspath(folder / "model.safetensors")]
    files = AdapterFiles(LoRAConfig(), {})
    adapter = models.adapter(shutil.copytree(on_modelscope, tmp_path / "modelscope/models/a--lora/snapshots/master"), 1)
    assert files.identify(LoRARequest("a", 1, "a/lora")).digest == files.digest(adapter, False)
    assert files.identify(LoRARequest("a", 1, "a/absent")) is None
