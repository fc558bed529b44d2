import json

import pytest
import torch
from safetensors.torch import save_file

import kvconnector as kvc

identify = kvc.ModelIdentity.from_pretrained


def weights():
    generator = torch.Generator().manual_seed(0)
    return {f"layer.{number}": torch.randn(128, 128, generator=generator) for number in range(4)}


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 10000, "_name_or_path": str(folder), **config}))
    return folder


def test_the_same_weights_in_another_folder_and_other_files_are_the_same_model(tmp_path):
    split = write(tmp_path / "split [*] ?", {}, transformers_version="9")
    for name, tensor in weights().items():
        save_file({name: tensor}, split / f"{name}.safetensors")
    assert identify(split) == identify(write(tmp_path / "whole", weights()))


@pytest.mark.parametrize("name", sorted(weights()))
def test_a_fine_tune_of_any_one_tensor_is_another_model(tmp_path, name):
    before = identify(write(tmp_path, weights()))
    assert identify(write(tmp_path, weights() | {name: weights()[name] * 1.001})) != before


@pytest.mark.parametrize("config", [{"rope_theta": 5}, {"quantization_config": {"bits": 4}}, {"never_heard_of": 1}])
def test_another_configuration_is_another_model(tmp_path, config):
    assert identify(write(tmp_path / "a", weights())) != identify(write(tmp_path / "b", weights(), **config))


def test_a_sparse_edit_needs_the_full_fingerprint_or_a_version(tmp_path, monkeypatch):
    edited = weights()
    edited["layer.1"][20, 20] += 1
    one, other = write(tmp_path / "a", weights()), write(tmp_path / "b", edited)
    assert identify(one) == identify(other)
    assert identify(one) != identify(other, weights_version="2")
    monkeypatch.setenv("KVC_FINGERPRINT", "Full")
    assert identify(one) != identify(other)


def test_pytorch_files_are_read_too(tmp_path):
    folders = [write(tmp_path / name, {}) for name in "abc"]
    for folder, scale in zip(folders, (1, 1, 2), strict=True):
        torch.save({name: tensor * scale for name, tensor in weights().items()}, folder / "pytorch_model.bin")
    assert identify(folders[0]) == identify(folders[1]) != identify(folders[2])


def test_a_stray_safetensors_file_does_not_hide_the_weights(tmp_path):
    save_file({"head": torch.ones(2)}, write(tmp_path, {}) / "value_head.safetensors")
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    before = identify(tmp_path)
    torch.save({name: -tensor for name, tensor in weights().items()}, tmp_path / "pytorch_model.bin")
    assert identify(tmp_path) != before


def test_without_weights_a_version_is_asked_for(tmp_path):
    with pytest.raises(kvc.ConfigError, match="KVC_WEIGHTS_VERSION"):
        identify(write(tmp_path, {}))
    assert identify(tmp_path, weights_version="1") != identify(tmp_path, weights_version="2")


@pytest.mark.parametrize("keep", [0, 5, 40, -100])
def test_a_cut_checkpoint_is_named(tmp_path, keep):
    path = write(tmp_path, weights()) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(kvc.ConfigError, match=r"model\.safetensors"):
        identify(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    save_file(weights(), write(tmp_path, {}) / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(kvc.ConfigError, match=r"two\.safetensors"):
        identify(tmp_path)


def test_a_path_that_is_no_folder_is_named(tmp_path):
    with pytest.raises(kvc.ConfigError, match="neither a model folder nor a Hub id"):
        identify(tmp_path / "missing")


def test_a_hub_id_and_its_folder_are_the_same_model():
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert identify(name) == identify(snapshot_download(name, allow_patterns=["config.json"]))
