"""Nesting and numbers in a model's files or in an argument give one error that names the file or the argument."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvconnector as kvc

HUGE = 10**30
BAD_JSON = {"deep": "[" * 100_000, "over the limit": '{"a":' * 101 + "1" + "}" * 101, "digits": "9" * 5000, "cut": "{"}


def write_weights(folder, header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4096))


def tensor(**fields):
    return {"dtype": "U8", "shape": [4096], "data_offsets": [0, 4096]} | fields


@pytest.mark.parametrize("name", ["config.json", "quantize_config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("case", BAD_JSON)
def test_a_bad_json_file_is_named(tmp_path, name, case):
    (tmp_path / name).write_text(BAD_JSON[case])
    with pytest.raises(kvc.ConfigError, match=f"{name}' (is nested|has a number|is not JSON)"):
        kvc.ModelIdentity.from_pretrained(tmp_path, weights_version="1")


@pytest.mark.parametrize(
    "content", [[], {"weight_map": {"a": 1}}, {"weight_map": {"a": []}}, {"weight_map": {"a": "x" * 9999}}]
)
def test_an_index_without_file_names_is_named(tmp_path, content):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(content))
    with pytest.raises(kvc.ConfigError, match=r"index\.json' is not an index|no weights can be read"):
        kvc.ModelIdentity.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "header",
    [
        *BAD_JSON.values(),
        [],
        {"a": 1},
        {"a": tensor(), "__metadata__": 1},
        {"a": tensor(dtype=HUGE)},
        {"a": tensor(shape=HUGE)},
        {"a": tensor(data_offsets=[0, HUGE])},
        {"a": tensor(data_offsets=[0, 1e999])},
        {"a": tensor(), "b": tensor(), "c": tensor()},
    ],
    ids=range(12),
)
def test_a_bad_safetensors_header_is_named(tmp_path, header):
    write_weights(tmp_path, header)
    with pytest.raises(kvc.ConfigError, match=r"model\.safetensors' cannot be read"):
        kvc.ModelIdentity.from_pretrained(tmp_path)


def test_a_configuration_at_the_limits_counts_to_its_last_value(tmp_path):
    save_file({"weight": np.zeros(4)}, tmp_path / "model.safetensors")

    def identity(value):
        nested = '{"a":' * 99 + value + "}" * 99
        (tmp_path / "config.json").write_text(f'\ufeff{{"padding": "{"x" * (2 << 20)}",\r\n"nested": {nested}}}')
        return kvc.ModelIdentity.from_pretrained(tmp_path)

    assert identity(str(HUGE)) == identity(str(HUGE)) != identity(str(HUGE + 1))


def test_a_config_argument_that_is_too_deep_or_circular_is_named():
    deep, circular = {}, {}
    for _ in range(5000):
        deep = {"a": deep}
    circular.update(a=circular, b=circular)
    for config in (deep, circular, {"a": 10**5000}):
        with pytest.raises(ValueError, match=r"^config "):
            kvc.ModelIdentity.from_tensors({}, config=config, weights_version="1")


def cache(block_size=16, region=(4096, 1, 1), num_blocks=1, **options):
    return kvc.PagedCache.from_addresses([region], block_size, num_blocks=num_blocks, dtype="uint8", **options)


@pytest.mark.parametrize("number", [HUGE, 10**5000], ids=["huge", "unprintable"])
@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("block_size", lambda number: kvc.Prefix.from_tokens([1], number)),
        ("block_size", lambda number: kvc.Prefix.from_hashes(["a"], number)),
        ("first_block", lambda number: kvc.Prefix.from_hashes([], 16, first_block=number)),
        ("media", lambda number: kvc.Prefix.from_tokens([1], 1, media=[kvc.Media(0, number, "a")])),
        ("token_ids", lambda number: kvc.Prefix.from_tokens([1, number], 1)),
        ("block_size", cache),
        ("window", lambda number: cache(window=number)),
        ("num_blocks", lambda number: cache(num_blocks=number)),
        ("size", lambda number: cache(region=(4096, 1, number))),
        ("stride", lambda number: cache(region=(4096, number, 1))),
    ],
)
def test_a_huge_argument_is_named(name, attempt, number):
    with pytest.raises(ValueError, match=name):
        attempt(number)
