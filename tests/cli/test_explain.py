import io
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvconnector as kvc
from tests.cli import LLAMA, QWEN, damage, put
from tests.plugins.attentionstore.fixtures import sdk
from tests.support import Engine, chain

__all__ = ["sdk"]


@pytest.fixture
def reach(cli):
    """Gives the reason and the stored tokens for each of a model's identities."""

    def explain(tokens, *arguments, model="llama"):
        report = cli("explain", model, "--token-ids", list(tokens), *arguments, "--json").json
        return [(row["prefix"]["reason"], row["prefix"]["stored_tokens"]) for row in report["identities"]]

    return explain


def checkpoint(folder, seed=0, **config):
    folder.mkdir(exist_ok=True)
    save_file({"weight": np.random.default_rng(seed).random(8)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 10000} | config))
    return folder


def test_explain_says_how_far_the_prefix_reaches_and_why_it_stops(reach):
    put(chain(4))
    put(chain(5), QWEN)
    assert reach(range(70)) == [("complete", 64)]
    assert reach(range(90)) == [("ends", 64)]
    assert reach([*range(40), 0, *range(41, 70)]) == [("diverges", 32)]
    assert reach(range(1, 70)) == reach(range(70), "--salt", "tenant") == [("diverges", 0)]
    assert reach(range(15)) == reach([]) == [("too_short", 0)]
    put(chain(7), start=5)
    assert reach(range(120)) == [("gap", 64)]
    put(chain(2, salt="tenant"))
    assert reach(range(70), "--salt", "tenant") == [("ends", 32)]
    assert reach(range(70), model="mistral") == []


def test_a_damaged_block_stops_the_prefix_only_when_no_tier_has_it_whole(cli, store, reach):
    put(chain(4))
    damage(store, "dram", 2)
    assert "64 of 64 tokens stored (48 in dram, 16 in disk)" in cli("explain", "llama", "--token-ids", [*range(64)]).out
    damage(store, "disk", 2)
    assert reach(range(64)) == [("corrupt", 32)]


def test_groups_with_larger_blocks_or_a_window_are_followed_as_a_lookup_follows_them(cli, reach):
    full, sliding = Engine(block_size=32, group="full"), Engine(group="sliding", window=20)
    with kvc.connect(LLAMA, [full.cache, sliding.cache]) as connector:
        connector.save(chain(8), [full.ids, [*[None] * 4, *sliding.ids[4:6], None, sliding.ids[7]]])
        assert connector.lookup(chain(8)) * 16 == 96
    assert reach(range(128)) == [("complete", 128), ("gap", 96)]
    shown = cli("explain", "llama", "--token-ids", [*range(128)]).out
    assert "no further than the shortest" in shown
    assert "(there)" not in shown


def test_explain_compares_stored_identities(cli, monkeypatch):
    for shard in ("heads 1/2", "heads 2/2"):
        put(chain(1), engine=Engine(dtype="float16", shard=shard))
        put(chain(2), engine=Engine(dtype="bfloat16", shard=shard))
    report = cli("explain", "llama", "--token-ids", [*range(32)], "--json").json
    (comparison,) = report["comparisons"]
    assert comparison["explanation"] == "same weights, but float16 there and bfloat16 here"
    assert comparison["differences"] == [{"field": "dtype", "there": "float16", "here": "bfloat16"}]
    assert (
        "same weights, but bfloat16 there and float16 here"
        in cli("explain", comparison["here"], comparison["there"]).out
    )
    assert cli("explain", "llama", "mistral").fails_with("'mistral'", "kvconnector stats")
    monkeypatch.setenv("KVC_NAMESPACE", "b")
    assert "would miss it: namespace 'default' there and 'b' here" in cli("explain", "llama").out


def test_a_model_is_found_by_its_weights_and_a_change_to_its_files_is_named(cli, reach, tmp_path):
    folder = checkpoint(tmp_path / "model")
    put(chain(2), kvc.ModelIdentity.from_pretrained(folder))
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert reach(range(32), model=copy) == [("complete", 32)]
    assert "would miss" not in cli("explain", f"{folder}/../model/").out
    assert "would miss it: rope_theta 10000 there and 5 here" in cli("explain", checkpoint(copy, rope_theta=5)).out
    assert "would miss it: other weights" in cli("explain", checkpoint(folder, seed=1)).out


@pytest.mark.parametrize("options", [{"fingerprint": "sampled"}, {"files": ["model.safetensors"]}, {}])
def test_a_model_is_found_whichever_digest_and_files_its_engine_used(cli, reach, tmp_path, options):
    folder = checkpoint(tmp_path / "model")
    save_file({"w": np.arange(9000)}, folder / "model.safetensors")
    (folder / "pytorch_model.bin").write_text("a second format")
    put(chain(2), kvc.ModelIdentity.from_pretrained(folder, **options))
    assert reach(range(32), model=shutil.copytree(folder, tmp_path / "copy")) == [("complete", 32)]


def test_blocks_that_no_plugin_stored_are_searched_for_by_tokens_and_that_is_said(cli, reach):
    put(kvc.Prefix.from_hashes(["a", "b"], 16))
    assert "under hashes of its own cannot be found" in cli("explain", "llama", "--token-ids", [*range(32)]).out
    put(chain(2))
    assert "hashes of its own" not in cli("explain", "llama", "--token-ids", [*range(32)]).out
    assert reach(range(32), "--lora", "adapter") == [("unknown", None)]


def test_a_remote_tier_is_asked_for_the_rest_of_the_prefix(cli, sdk, monkeypatch):
    put(chain(4))
    put(chain(1), backend="local")
    monkeypatch.setenv("KVC_BACKEND", "local,attentionstore")
    command = ("explain", "llama", "--token-ids", [*range(90)], "--json")
    report = cli(*command).json
    assert (report["identities"][0]["prefix"]["by_tier"], report["not_covered"]) == (
        {"dram": 16, "attentionstore": 48},
        [],
    )

    def down(call, proceed):
        raise sdk.AttentionStoreSDKError("out of order")

    sdk.hooks.update(match=down)
    report = cli(*command).json
    sdk.hooks.clear()
    assert (report["identities"][0]["prefix"]["by_tier"], report["not_covered"]) == ({"dram": 16}, ["attentionstore"])


def test_token_ids_can_come_from_standard_input(cli, monkeypatch):
    put(chain(2))
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(map(str, range(33))).encode("utf-8-sig")))
    )
    assert "32 of 33 tokens stored" in cli("explain", "llama", "--token-ids", "-").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--token-ids", "1,-2"], "'-2': use whole numbers"),
        (["--token-ids", "1", "--prompt", "a"], "use one of"),
        (["--token-ids", "1", "--chat"], "--chat needs a text"),
        (["--prompt-file", "/nowhere"], "cannot be read"),
        (["--token-ids", "1", "--lora", "name="], "--lora names no adapter"),
        (["--lora", "adapter"], "--lora needs a prompt"),
    ],
)
def test_a_bad_prompt_is_one_sentence_with_the_remedy(cli, arguments, words):
    assert cli("explain", "llama", *arguments).fails_with(words)


def test_explain_agrees_with_what_the_transformers_plugin_loads(cli, tmp_path):
    import tokenizers
    import transformers

    from kvconnector_transformers import CachedModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "user": 1, "a": 2, "b": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    messages = [{"role": "user", "content": "a b " * 20}]
    for dtype in ("float32", "float32", "bfloat16", "bfloat16"):
        with CachedModel(transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)) as cached:
            cached.generate(tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids, max_new_tokens=1)
    assert cli("explain", folder, "--prompt", "a").fails_with("tokenizer", "--token-ids")
    tokenizer.save_pretrained(folder)
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    report = cli("explain", folder, "--chat", "--prompt-file", tmp_path / "chat.json", "--json").json
    assert [row["prefix"]["stored_tokens"] for row in report["identities"]] == [cached.loaded[0].tokens] * 2 == [32, 32]
    assert [(row["engine"], row["differences"]) for row in report["identities"]] == [("transformers", [])] * 2
    assert report["comparisons"][0]["explanation"].endswith(" here; other weights (or the same ones, cast)")
    edited = cli("explain", report["identities"][0]["id"], "--chat", "--prompt", "a b " * 10 + "b " * 20).out
    assert "16 of 41 tokens stored (16 in dram): it departs from a stored prompt within tokens 16 to 31 ('b a" in edited
    assert "another chat template" in cli("explain", folder, "--prompt", "a b " * 20).out
    with_adapter = cli("explain", folder, "--prompt", "a", "--lora", "adapter").out
    assert "Unknown: with transformers an adapter is part of the identity" in with_adapter
    assert "Found by name" in with_adapter
