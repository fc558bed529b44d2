"""Golden keys of the plugins that need no environment of their own. The others are tested beside their engines."""

import json

import pytest
import torch
import transformers

from kvconnector_transformers import CachedModel
from tests.format import golden
from tests.format.cases import BLOCKS, cases
from tests.plugins.attentionstore.fixtures import flip_a_bit, sdk  # noqa: F401
from tests.without_catalog import without_catalog  # noqa: F401


@pytest.mark.parametrize("name", ["plain tokens", "salt", "window group"])
def test_attentionstore_sdk_gets_the_golden_names_tokens_and_records(sdk, name):  # noqa: F811
    (case,) = (case for case in cases() if case.name == name)

    def writes():
        return [call for call in sdk.calls if call.verb == "write"]

    def files(call):
        return [call.instance.file(hash_id) for hash_id in call.hash_ids]

    def described(call):
        who = call.instance
        # Format 1 gives the names that are still read, in AS_NAMESPACE itself. Writes add the geometry to it.
        namespace, _, geometry = who.namespace.rpartition("-")
        assert geometry == f"{who.block_size}x{who.k_bytes}"
        instance = [namespace, who.model_version, who.shard_id, who.layer_num, who.block_size, who.k_bytes]
        records = [file.read_bytes().hex() for file in files(call)]
        return {"instance": repr(instance), "tokens": repr(call.tokens), "start": call.start, "records": records}

    with case.connect() as connector:
        sdk.calls.clear()
        assert case.save(connector) == BLOCKS
        first = list(map(described, writes()))
        flip_a_bit(files(writes()[0])[0])
        assert not case.loads(connector)
        sdk.calls.clear()
        assert case.save(connector) == BLOCKS
    golden.check("attentionstore", name, {"first": first, "spare": list(map(described, writes()))})


@pytest.mark.parametrize("salt", [None, "tenant"])
def test_transformers_saves_under_the_golden_keys(monkeypatch, salt):
    config = transformers.AutoConfig.from_pretrained(golden.MODEL_FOLDER)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 61 - 30).view(weight.shape) / 256
    # The defaults and the buffers that a model gets vary with the version of transformers, and the latter with the CPU.
    # They are pinned on the classes, since a method that is replaced on the model itself counts as an edit.
    monkeypatch.setattr(type(config), "to_json_string", lambda *_, **__: json.dumps(golden.MODEL_CONFIG))
    monkeypatch.setattr(type(model), "named_buffers", lambda *_, **__: iter([("frequencies", torch.ones(4))]))
    with golden.saving_golden_keys("transformers", f"salt {salt}"), CachedModel(model.eval()) as cached:
        cached.generate(torch.arange(3, 40)[None], salt=salt, max_new_tokens=1, do_sample=False)
