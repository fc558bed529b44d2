"""CachedModel where a program expects the model itself."""

import pytest
import tokenizers
import torch
import transformers

from kvconnector_transformers import CachedModel
from tests.plugins.transformers import sweep, tiny
from tests.plugins.transformers.test_generate import check, make, prompt


def words(count, seed=0):
    return " ".join(f"w{token}" for token in prompt(count, seed)[0].tolist())


def test_a_pipeline_hits_and_answers_as_with_the_plain_model(monkeypatch):
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(128)}, "w2"))
    table.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table, pad_token="w0", padding_side="left")
    errors, options = [], {"tokenizer": tokenizer, "max_new_tokens": 8, "do_sample": False, "device": "cpu"}
    monkeypatch.setattr(transformers.pipelines.base.logger, "error", errors.append)
    with CachedModel(make()) as cached:
        plain, pipe = (transformers.pipeline("text-generation", model=one, **options) for one in (cached.model, cached))
        for skipped in 0, 64:
            assert pipe(words(70)) == plain(words(70))
            assert [transfer.tokens for transfer in cached.loaded] == [skipped]
        batch = [words(70), words(40)]
        assert pipe(batch, batch_size=2) == plain(batch, batch_size=2)
        assert [transfer.tokens for transfer in cached.loaded] == [48, 32]
    assert not errors


def test_attributes_are_read_from_and_written_to_the_model():
    with CachedModel(model := make()) as cached:
        assert (cached.device, cached.dtype) == (model.device, model.dtype)
        assert cached.config is model.config and cached.lm_head is model.lm_head and cached.model is model
        assert isinstance(cached, CachedModel) and isinstance(cached, transformers.LlamaForCausalLM)
        assert torch.equal(cached(prompt(9)).logits, model(prompt(9)).logits)
        cached.generation_config = transformers.GenerationConfig(max_new_tokens=3)
        assert model.generate(prompt(9)).shape == cached.generate(prompt(9)).shape == (1, 12)
        assert cached.eval().to(torch.float64) is cached and model.dtype == torch.float64
        with pytest.raises(AttributeError, match="nonesuch"):
            _ = cached.nonesuch


def test_generate_takes_the_models_positional_arguments():
    config = transformers.GenerationConfig(max_new_tokens=9)
    only_fives = transformers.LogitsProcessorList([lambda _, scores: scores + 1e3 * (torch.arange(128) == 5)])
    stop = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(43)])
    with CachedModel(make()) as cached:
        for skipped in 0, 32:
            assert cached.generate(prompt(40), config, only_fives, stop)[0, 40:].tolist() == [5, 5, 5]
            assert cached.loaded[0].tokens == skipped
        with pytest.raises(TypeError, match="logits_processor"):
            cached.generate(prompt(40), config, only_fives, logits_processor=only_fives)


@pytest.mark.parametrize(("kind", "loaded"), [("hybrid", [64]), ("dynamic", [64]), ("static", [])])
def test_a_cache_implementation_that_changes_nothing_still_hits(kind, loaded):
    model = make("gemma2")
    model.generation_config.cache_implementation = kind
    with CachedModel(model) as cached:
        check(cached, prompt(70))
        assert check(cached, prompt(70))[0] == loaded


def test_a_seed_gives_the_same_samples_with_and_without_the_store():
    def sample(model):
        torch.manual_seed(3)
        return model.generate(prompt(70), do_sample=True, num_return_sequences=2, max_new_tokens=9)

    with CachedModel(make(), audit=1e-12) as cached:
        assert sample(cached).tolist() == sample(cached).tolist() == sample(cached.model).tolist()
        assert cached.loaded[0].tokens == 64


def test_loaded_counts_only_what_the_batch_skipped():
    with CachedModel(make()) as cached:
        check(cached, prompt(70))
        with sweep.computed_widths(cached.model) as widths:
            assert check(cached, torch.cat([prompt(70), prompt(70, 1)]))[0] == [0, 0]
        assert set(widths.values()) == {70}
        partly = torch.cat([prompt(40, 1), prompt(30, 2)], 1)
        assert check(cached, torch.cat([prompt(70), partly]))[0] == [32, 32]


def test_a_prefill_in_chunks_starts_from_the_stored_prefix():
    with CachedModel(make()) as cached:
        assert [check(cached, prompt(length), prefill_chunk_size=7)[0] for length in (40, 70)] == [[0], [32]]


def test_text_from_a_multimodal_processor_hits():
    types = torch.zeros(1, 40, dtype=torch.long)
    with CachedModel(tiny.build("Qwen2_5_VLForConditionalGeneration")) as cached:
        assert [check(cached, prompt(40) + 10, mm_token_type_ids=types)[0] for _ in range(2)] == [[0], [32]]


def test_token_types_that_change_the_kv_even_as_zeros_run_without_the_store():
    with CachedModel(make("gpt2")) as cached:
        check(cached, prompt(40))
        assert check(cached, prompt(40), token_type_ids=torch.zeros(1, 40, dtype=torch.long))[0] == []
