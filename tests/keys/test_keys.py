"""Key derivation is part of the stored format. A change to a golden value orphans every user's store."""

import dataclasses
import os

import pytest
import torch
from safetensors.torch import save_file

import kvconnector as kvc
from kvconnector.keys.scope import Scope
from tests.support import MODEL, Engine, chain, run


def golden_values(folder):
    weights = {"a": torch.arange(5000, dtype=torch.float32), "b": torch.ones(2, 3, dtype=torch.bfloat16)}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text('{"rope_theta": 10000.0, "_name_or_path": "x"}')
    model = kvc.ModelIdentity.from_pretrained(folder, fingerprint="sampled")
    tensors = [torch.zeros(2, 16, 4, dtype=torch.bfloat16), torch.zeros(2, 4, 16).transpose(1, 2)]
    layout = kvc.PagedCache.from_tensors(tensors, 16, variant="v", group="g", shard="s", window=9).layout
    plain = kvc.Prefix.from_tokens(range(32), 16)
    extras = {"salt": "s", "adapter": "a", "media": [kvc.Media(4, 20, "d")]}
    return {
        "plain": plain.keys[1].hex(),
        "extras": kvc.Prefix.from_tokens(range(32), 16, **extras).keys[1].hex(),
        "hashes": kvc.Prefix.from_hashes([b"\1", "two"], 16, **extras).keys[1].hex(),
        "checkpoint": model.weights,
        "full": kvc.ModelIdentity.from_pretrained(folder, fingerprint="full").weights,
        "in memory": kvc.ModelIdentity.from_tensors(weights, fingerprint="sampled").weights,
        "auto": kvc.ModelIdentity.from_pretrained(folder).weights,
        "auto in memory": kvc.ModelIdentity.from_tensors(weights).weights,
        "config": model.config,
        "layout": layout.to_json(),
        "stored": Scope("default", model, "7", layout).stored_keys(plain.keys)[1].hex(),
    }


GOLDEN = {
    "plain": "3a6129d49aa944ae7b48153c657ebca3b02d04d10ecbe1240f9796cc79104024",
    "extras": "7c902b37032ace3adc7a2b01760e303653f120ac98606c91359d22a705052856",
    "hashes": "11657be8bce7f720686068d9ce01cbf485e47b72c564f3b784d77925517d90a6",
    "checkpoint": "ccff9ddd056f4f5dd885915780ceb16fa19d29244d3d23085bef056baace8cb5",
    "full": "1498037dc1ba0d0980a8047c0171ab0ee5ec9a3a32d0b7685ad964c69be012a1",
    "in memory": "6867be9e23be40f1a516e20a8956c45475df1c57569e008322d366b2639ff404",
    "auto": (
        "3942fa64fd763f5264d6cb85f6fb0edafa583e481c05338d42573307de42721c"
        "+sampled:ccff9ddd056f4f5dd885915780ceb16fa19d29244d3d23085bef056baace8cb5"
    ),
    "auto in memory": (
        "7d35aa878ab691ab34ce2fadd96def852cd05d35a17b114180fb070c96b2c8cb"
        "+sampled:6867be9e23be40f1a516e20a8956c45475df1c57569e008322d366b2639ff404"
    ),
    "config": '{"config.json":{"rope_theta":10000.0}}',
    "layout": (
        '{"block_size":16,"group":"g","pieces":[["bfloat16",2,[16,4],[0,1]],["float32",4,[16,4],[1,0]]],'
        '"shard":"s","variant":"v","window":9}'
    ),
    "stored": "a9381352161a2bd9beb39332f85157274509289b7ee0cf5d6fce46d05863edd4",
}


def test_keys_have_their_golden_values(tmp_path):
    assert golden_values(tmp_path) == GOLDEN


@pytest.mark.parametrize("seed", ["1", "2"])
def test_keys_do_not_depend_on_the_hash_seed(seed):
    code = "print(kvc.Prefix.from_tokens(range(32), 16).keys[1].hex())"
    assert run(code, env=os.environ | {"PYTHONHASHSEED": seed}).strip() == GOLDEN["plain"]


@pytest.mark.parametrize(
    "reader",
    [
        {"prefix": {"adapter": "b", "salt": "x"}},
        {"prefix": {"salt": "x"}},
        {"prefix": {"adapter": "a", "salt": "y"}},
        {"model": kvc.ModelIdentity("other weights")},
        {"model": dataclasses.replace(MODEL, config="other quantisation")},
        {"settings": {"namespace": "other"}},
        {"settings": {"weights_version": "2"}},
        {"layout": {"dtype": "float8_e4m3fn"}},
        {"layout": {"variant": "other kernel"}},
        {"layout": {"shard": "context-parallel rank 1"}},
        {"layout": {"group": "other"}},
        {"layout": {"pieces": 2, "piece_bytes": 8192}},
    ],
    ids=str,
)
def test_whatever_changes_the_kv_misses(reader):
    writer, prefix = Engine(), chain(4, adapter="a", salt="x")
    with writer.connect() as connector:
        writer.save(connector, prefix)
        assert connector.lookup(prefix) == 4
    engine, asked = Engine(**reader.get("layout", {})), chain(4, **reader["prefix"]) if "prefix" in reader else prefix
    with engine.connect(reader.get("model", MODEL), **reader.get("settings", {})) as connector:
        assert connector.lookup(asked) == 0
        assert engine.load(connector, asked).reason == "miss"


def test_a_models_name_is_no_part_of_a_key():
    engine = Engine()
    with engine.connect(dataclasses.replace(MODEL, name="one")) as connector:
        engine.save(connector, chain(4))
    with engine.connect(dataclasses.replace(MODEL, name="another")) as connector:
        assert engine.load(connector, chain(4)).blocks == 4
