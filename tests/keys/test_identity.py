import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies
from safetensors.torch import save_file

import kvconnector as kvc
from kvconnector.keys import digest_pairs
from kvconnector.keys.weights import weight_digest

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


@pytest.mark.parametrize("large", [False, True])
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(back=strategies.integers(1, 4 * 128 * 128 * 4), bit=strategies.integers(0, 7))
def test_any_one_changed_bit_is_another_model(tmp_path, monkeypatch, large, back, bit):
    monkeypatch.setattr(weight_digest, "SMALL_BYTES", 0 if large else 1 << 30)
    before = identify(write(tmp_path, weights())).weights
    content = bytearray((tmp_path / "model.safetensors").read_bytes())
    content[-back] ^= 1 << bit
    (tmp_path / "model.safetensors").write_bytes(content)
    assert digest_pairs.as_full(identify(tmp_path).weights) != digest_pairs.as_full(before)


def test_only_the_sampled_fingerprint_overlooks_a_sparse_edit(tmp_path, monkeypatch):
    edited = weights()
    edited["layer.1"][20, 20] += 1
    one, other = write(tmp_path / "a", weights()), write(tmp_path / "b", edited)
    assert identify(one) != identify(other)
    assert identify(one, fingerprint="sampled") == identify(other, fingerprint="sampled")
    assert identify(one, fingerprint="sampled") != identify(other, fingerprint="sampled", weights_version="2")
    monkeypatch.setenv("KVC_FINGERPRINT", "Full")
    assert identify(one) != identify(other)


def two_formats(tmp_path):
    """Two folders with the same safetensors, beside PyTorch files that differ."""
    folders = [write(tmp_path / name, weights()) for name in "ab"]
    for scale, folder in enumerate(folders, 1):
        torch.save({name: scale * tensor for name, tensor in weights().items()}, folder / "pytorch_model.bin")
    return folders


def test_a_second_format_counts_unless_the_engine_says_what_it_loads(tmp_path):
    one, other = two_formats(tmp_path)
    assert identify(one) != identify(other)
    assert identify(one, files=["model.safetensors"]) == identify(other, files=[other / "model.safetensors"])
    assert identify(one, files=["model.safetensors"]) == identify(write(tmp_path / "alone", weights()))


@pytest.mark.parametrize("mode", ["auto", "sampled", "full"])
def test_the_files_that_the_engine_loads_count_under_every_fingerprint(tmp_path, mode):
    found = [identify(folder, files=["pytorch_model.bin"], fingerprint=mode) for folder in two_formats(tmp_path)]
    assert found[0] != found[1]
    assert not digest_pairs.pairs_in(
        found[0].weights
    )  # the samples are of other files, so their blocks are not adopted


@pytest.mark.parametrize("mode", ["sampled", "full"])
def test_naming_some_of_the_usual_files_keeps_the_keys_of_the_other_fingerprints(tmp_path, mode):
    save_file({"head": torch.ones(2)}, write(tmp_path, weights()) / "value_head.safetensors")
    assert identify(tmp_path, files=["model.safetensors"], fingerprint=mode) == identify(tmp_path, fingerprint=mode)


def test_it_matters_which_file_holds_a_tensor_that_two_have(tmp_path):
    found = set()
    for names in (["adapter_model", "previous"], ["previous", "adapter_model"]):
        for value, name in enumerate(names):
            save_file({"w": torch.full((2,), value)}, write(tmp_path, {}) / f"{name}.safetensors")
        found.add(identify(tmp_path))
    assert len(found) == 2


def test_a_files_metadata_counts(tmp_path):
    found = set()
    for scale in "12":
        save_file(weights(), write(tmp_path, {}) / "model.safetensors", {"scale": scale})
        found.add(identify(tmp_path))
    assert len(found) == 2


def test_a_dangling_link_to_a_second_format_is_passed_over(tmp_path):
    before = identify(write(tmp_path, weights()))
    (tmp_path / "pytorch_model.bin").symlink_to("gone")
    assert identify(tmp_path) == before
    assert kvc.ModelIdentity(**vars(before)) == before


def test_loaded_files_may_have_any_format(tmp_path):
    found = []
    for content in (b"one", b"two", b"one"):
        (write(tmp_path, {}) / "model.pdparams").write_bytes(content)
        found.append(identify(tmp_path, files=["model.pdparams"]))
    assert found[0] == found[2] != found[1]


def test_the_shards_that_the_index_chooses_count(tmp_path):
    for scale, name in enumerate(("old", "new"), 1):
        save_file({"w": torch.full((2,), scale)}, write(tmp_path, {}) / f"model-{name}.safetensors")
    found = set()
    for name in ("old", "new"):
        index = {"weight_map": {"w": f"model-{name}.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        found.add(identify(tmp_path))
    assert len(found) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "at least one"),
        ("model.safetensors", "a list"),
        ([3], "a list"),
        (["gone.bin"], "gone"),
        (["."], "regular"),
    ],
)
def test_a_bad_list_of_files_is_named(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        identify(write(tmp_path, weights()), files=files)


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

    name = "distilbert/distilgpt2"
    assert identify(name) == identify(snapshot_download(name, allow_patterns=["config.json"]))
