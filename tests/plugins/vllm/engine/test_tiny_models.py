"""Random models on real engines, held to the log-probabilities of an engine without a cache."""

import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.cli.conftest import cli
from tests.plugins.vllm import models
from tests.plugins.vllm.engine.process import OURS, TINY, Engine, assert_same, cached, prompt

__all__ = ["cli"]

TEXT = prompt(300)
BRANCH = {"prompt_token_ids": TEXT["prompt_token_ids"][:200] + prompt(70, seed=1)["prompt_token_ids"]}
SECOND_BRANCH = {"prompt_token_ids": TEXT["prompt_token_ids"][:200] + prompt(70, seed=2)["prompt_token_ids"]}


def generate(model, prompts=(TEXT,), **options):
    with Engine(model, **TINY | options) as engine:
        return engine.generate(prompts)


def uncached(model, prompts=(TEXT,), **options):
    return generate(model, prompts, kv_transfer_config=None, **options)


def test_float16_writer_and_bfloat16_reader_share_nothing(llama):
    assert cached(generate(llama, [TEXT, TEXT], dtype="float16")) == [0, 288]
    answers = generate(llama, dtype="bfloat16")
    assert cached(answers) == [0]
    assert_same(answers, uncached(llama, dtype="bfloat16"))


def test_weights_decide_a_hit_and_not_their_folder(llama, tmp_path):
    folder = str(shutil.copytree(llama, tmp_path / "model"))
    first = generate(folder)
    elsewhere = generate(llama)
    assert cached(first + elsewhere) == [0, 288]
    assert_same(elsewhere, first)
    other = generate(models.checkpoint(folder, seed=1))
    assert cached(other) == [0] and other[0].tokens != first[0].tokens
    assert_same(other, uncached(folder))


def test_salt_adapter_embeddings_and_generated_tokens_each_hit_only_their_own(cli, llama, tmp_path):
    options = TINY | {
        "enable_lora": True,
        "enable_prompt_embeds": True,
        "max_num_batched_tokens": 96,
        "max_num_seqs": 4,
    }
    embeddings = torch.randn(2, 100, models.HIDDEN, generator=torch.Generator().manual_seed(0)).numpy()
    a, b, copy = (models.adapter(tmp_path / name, seed) for name, seed in (("a", 1), ("b", 2), ("copy", 1)))

    def cases(engine, lora, salt, embedded):
        answers = engine.generate([TEXT], count=40)
        turn = {"prompt_token_ids": TEXT["prompt_token_ids"] + answers[0].tokens}
        answers += engine.generate([turn, TEXT | {"cache_salt": salt}, {"prompt_embeds": embeddings[embedded]}])
        return answers + engine.generate([TEXT], lora=lora)

    with Engine(llama, **options, kv_transfer_config=None) as engine:
        same, different = cases(engine, ("a", 1, a), "x", 0), cases(engine, ("b", 2, b), "y", 1)
    assert len({tuple(answer.tokens[:8]) for answer in (same[0], same[-1], different[-1])}) == 3
    with Engine(llama, **options) as engine:
        written = cases(engine, ("a", 1, a), "x", 0)
    for adapter, stored in ((copy, 288), (b, 0)):
        report = cli("explain", llama, "--token-ids", TEXT["prompt_token_ids"], "--lora", adapter, "--json").json
        assert [row["prefix"]["stored_tokens"] for row in report["identities"]] == [stored]
    with Engine(llama, **options) as engine:
        missed, hit = cases(engine, ("a", 1, b), "y", 1), cases(engine, ("other", 2, copy), "x", 0)
    assert cached(written) == [0, 320, 0, 0, 0]
    assert cached(missed) == [288, 320, 0, 0, 0]
    assert cached(hit) == [288, 320, 288, 96, 288]
    assert_same(written + missed + hit, same + different + same)


def test_engine_resets_right_after_a_save_and_a_connector_reset_ends_the_hits(llama):
    extra = {"connectors": [OURS]}
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    with Engine(llama, **TINY, enable_prefix_caching=True, kv_transfer_config=transfer) as engine:
        engine.begin([TEXT], count=1)
        answers = engine.finish()
        assert engine.reset()
        engine.settle()
        answers += engine.generate([TEXT], count=1)
        assert engine.metric("tokens_loaded_total") == 288
        assert engine.reset(reset_connector=True)
        answers += engine.generate([TEXT], count=1)
    assert cached(answers) == [0, 288, 0]
    assert_same(answers[1:], answers[:1] * 2)


def test_preempted_requests_resume_from_the_store(llama):
    prompts, options = [prompt(100, seed) for seed in range(4)], TINY | {"num_gpu_blocks_override": 20}
    with Engine(llama, **options) as engine:
        engine.begin(prompts, count=120)
        answers = engine.finish()
        assert engine.metric("tokens_loaded_total") > 0
    with Engine(llama, **TINY, kv_transfer_config=None) as engine:
        assert_same(answers, engine.generate(prompts, count=120))


@pytest.mark.parametrize(
    ("kind", "options", "hits"),
    [
        ("gemma2", {"max_num_batched_tokens": 96, "max_num_seqs": 4}, [288, 0, 192]),
        # With a chunk of more than one block, the CPU build's Mamba kernel fails, with or without a connector.
        (
            "granitemoehybrid",
            {"enable_prefix_caching": True, "max_num_batched_tokens": 64, "max_num_seqs": 4},
            [256, 0, 192],
        ),
    ],
    ids=["sliding window", "mamba"],
)
def test_other_kinds_of_cache_restore_exactly(tmp_path, kind, options, hits):
    model = models.checkpoint(tmp_path / kind, kind)
    generate(model, **options)
    answers = generate(model, [TEXT, BRANCH, SECOND_BRANCH], **options)
    assert cached(answers) == hits
    assert_same(answers, uncached(model, [TEXT, BRANCH, SECOND_BRANCH], **options))


def test_cpu_kernel_for_latent_attention_is_refused_by_name(tmp_path):
    with pytest.raises(AssertionError, match=r"ConfigError: .*CPU_MLA"):
        generate(models.checkpoint(tmp_path, "deepseek_v2"), block_size=16)


def test_two_tensor_parallel_ranks_restore_exactly_and_share_nothing_with_one(llama):
    single = generate(llama)
    with Engine(llama, **TINY, tensor_parallel_size=2) as engine:
        answers = engine.generate([TEXT, TEXT])
    assert cached(answers) == [0, 288]
    assert_same(answers, single * 2)


def test_engines_of_one_and_two_ranks_share_both_ways_if_asked_to(llama, monkeypatch):
    monkeypatch.setenv("KVC_SHARED_TP_SIZE", "2")
    other = prompt(300, seed=3)
    with Engine(llama, **TINY) as single, Engine(llama, **TINY, tensor_parallel_size=2) as double:
        computed = single.generate([TEXT]) + double.generate([other])
        loaded = double.generate([TEXT]) + single.generate([other])
    assert cached(computed + loaded) == [0, 0, 288, 288]
    assert_same(loaded, computed)


def test_pause_keeps_the_cache_until_a_weight_changes_and_a_version_shares_it_again(llama, tmp_path):
    with Engine(llama, **TINY) as engine, Engine(llama, **TINY) as other:
        first = engine.generate([TEXT])
        engine.pause()
        kept = engine.generate([TEXT])
        engine.pause(scale=2)
        changed = engine.generate([TEXT])
        engine.pause(version="1")
        other.pause(scale=2, version="1")
        named = engine.generate([TEXT]) + other.generate([TEXT])
        for each, scale in ((engine, 2), (other, -1)):  # two training runs that differ only in linear layers
            file = shutil.copytree(llama, tmp_path / str(scale)) / "model.safetensors"
            save_file(
                {
                    name: (weight * scale if "v_proj" in name else weight).clone()
                    for name, weight in load_file(file).items()
                },
                file,
            )
            each.reload(str(file.parent), "step-200")
        runs = engine.generate([TEXT]) + other.generate([TEXT])
        engine.reload(str(tmp_path / "2"), "step-201")
        other.reload(str(tmp_path / "2"), "step-201")
        alike = engine.generate([TEXT]) + other.generate([TEXT])
    assert cached(first + kept + changed + named) == [0, 288, 0, 0, 288]
    assert cached(runs + alike) == [0, 0, 0, 288]
    assert changed[0].logprobs != first[0].logprobs
    assert_same(kept + named, first + changed * 2)


def test_image_hits_from_a_copy_of_the_model_in_another_folder(tmp_path):
    def ask(folder, *colours):
        text = "3 <image> " + " ".join(map(str, range(4, 200)))
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (32, 32), each)}} for each in colours
        ]
        return generate(str(folder), prompts, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 1})

    folder = models.vision_checkpoint(tmp_path / "here")
    first, elsewhere = ask(folder, "green"), ask(shutil.copytree(folder, tmp_path / "there"), "green", "white")
    assert cached(first + elsewhere) == [0, 192, 0]
    assert_same(elsewhere[:1], first)
    assert elsewhere[1].logprobs != first[0].logprobs
