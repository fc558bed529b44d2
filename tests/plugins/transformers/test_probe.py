"""Models that transformers does not have, each of which misbehaves in a way that only running it can show."""

import random

import pytest
import torch
import transformers

import kvconnector as kvc
from kvconnector_transformers import CachedModel
from tests.plugins.transformers import images, tiny
from tests.plugins.transformers.test_generate import DECODER, SPECIAL, check, make, prompt


def altered(change, **options):
    """Return a Llama whose every forward pass first calls `change(model, arguments, cached_tokens)`."""

    class Newer(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, shift=None, **others):
            past = cache.get_seq_length() if cache is not None else 0
            if position_ids is None:
                position_ids = past + torch.arange(input_ids.shape[1])[None]
            embeds = self.model.embed_tokens(input_ids)
            given = {"ids": input_ids, "inputs_embeds": embeds, "position_ids": position_ids, "shift": shift}
            change(self, given, past)
            del given["ids"], given["shift"]
            return super().forward(attention_mask=attention_mask, cache=cache, **given, **others)

    torch.manual_seed(0)
    return Newer(transformers.LlamaConfig(**DECODER | SPECIAL | options)).eval()


def long_prompt(length):
    return torch.randint(3, 100, (1, 400), generator=torch.Generator().manual_seed(0))[:, :length]


def padded():
    batch = torch.cat([prompt(70), torch.cat([torch.zeros(1, 27, dtype=torch.long), prompt(43, 1)], 1)])
    return batch, (batch != 0).long()


def warnings(caplog):
    return [message for message in caplog.messages if "a call to generate" in message]


def restarts_its_positions(model, given, past):
    given["position_ids"] = torch.arange(given["ids"].shape[1])[None]


def mixes_in_the_token_before(model, given, past):
    given["inputs_embeds"] = given["inputs_embeds"] + torch.nn.functional.pad(given["inputs_embeds"], (0, 0, 1, -1))


def looks_ahead(model, given, past):
    given["inputs_embeds"] = given["inputs_embeds"] + given["inputs_embeds"].mean(1, keepdim=True)


def squeezes_a_long_prompt(model, given, past):
    given["position_ids"] = given["position_ids"] / (2 if past + given["ids"].shape[1] > 64 else 1)


def marks_generated_tokens(model, given, past):
    given["inputs_embeds"] = given["inputs_embeds"] + 0.1 * (given["ids"].shape[1] == 1)


def remembers_its_prompt(model, given, past):
    if not past:
        model.prompt_length = given["ids"].shape[1]
    given["position_ids"] = given["position_ids"] + (model.prompt_length if past else 0)


def draws_noise(model, given, past):
    given["inputs_embeds"] = given["inputs_embeds"] + 0.1 * torch.randn_like(given["inputs_embeds"])


def cannot_resume(model, given, past):
    assert not past or given["ids"].shape[1] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (restarts_its_positions, "continues from a cache"),
        (mixes_in_the_token_before, "continues from a cache"),
        (marks_generated_tokens, "continues from a cache"),
        (remembers_its_prompt, "continues from a cache"),
        (looks_ahead, "tokens after it"),
        (draws_noise, "tokens after it"),
        (squeezes_a_long_prompt, "total length"),
        (cannot_resume, "AssertionError"),
    ],
)
def test_a_model_whose_hits_would_be_wrong_is_refused_by_name(change, reason, dtype):
    with pytest.raises(kvc.ConfigError, match=f"Newer.*{reason}"):
        CachedModel(altered(change).to(dtype))


def keeps_an_offset_in(place):
    def change(model, given, past):
        holder = place(model)
        if not past:
            holder["offset"] = given["shift"] or 0
        given["position_ids"] = given["position_ids"] + holder["offset"]

    return change


@pytest.mark.parametrize("hidden", [False, True], ids=["in an attribute", "in a closure"])
def test_an_offset_left_by_another_call_does_not_reach_a_hit(hidden):
    closure = {}
    model = altered(keeps_an_offset_in(lambda model: closure if hidden else vars(model.model.norm)))
    with CachedModel(model) as cached:
        check(cached, prompt(40))
        (cached if hidden else model).generate(prompt(9), shift=7, max_new_tokens=1)
        assert check(cached, prompt(100))[0] == [32]
        (cached if hidden else model)(prompt(9), shift=7)
        assert check(cached, prompt(110))[0] == [96]


def test_a_state_that_stays_and_changes_the_kv_turns_the_store_off_while_it_lasts(caplog):
    def steered(model, given, past):
        given["inputs_embeds"] = given["inputs_embeds"] + getattr(model, "steering", 0)

    with CachedModel(altered(steered)) as cached:
        check(cached, prompt(40))
        cached.model.steering = 0.5
        assert [check(cached, prompt(100))[0] for _ in range(2)] == [[], []]
        cached.model.steering = 0
        assert check(cached, prompt(100))[0] == [32]
    assert ["other KV than before" in message for message in warnings(caplog)] == [True]


def test_a_model_that_counts_padding_as_positions_shares_only_unpadded_rows(caplog):
    def counts_columns(model, given, past):
        given["position_ids"] = past + torch.arange(given["ids"].shape[1])[None]

    batch, mask = padded()
    with CachedModel(altered(counts_columns)) as cached:
        assert [check(cached, batch, attention_mask=mask)[0] for _ in range(2)] == [[], []]
        assert [check(cached, prompt(43, 1))[0] for _ in range(2)] == [[0], [32]]
    assert ["padding" in message for message in warnings(caplog)] == [True]


@pytest.mark.parametrize("measure", ["positions", "columns"])
@pytest.mark.parametrize("declared", [200, 2048], ids=["past the declared length", "within it"])
def test_scaling_that_starts_beyond_the_first_trials_ends_caching_there(measure, declared, caplog):
    def squeezes(model, given, past):
        length = given["position_ids"].max() + 1 if measure == "positions" else past + given["ids"].shape[1]
        given["position_ids"] = given["position_ids"] / (2 if length > 200 else 1)

    with CachedModel(altered(squeezes, max_position_embeddings=declared)) as cached:
        assert [check(cached, long_prompt(length))[0] for length in (120, 150, 300, 300)] == [[0], [112], [], []]
        assert check(cached, long_prompt(190))[0] == [144]  # whose answer crosses the limit
        assert cached.saved[0].tokens == 0
    assert ["total length" in message for message in warnings(caplog)] == [True, True]


def test_a_special_token_that_changes_the_tokens_before_it_is_never_cached(caplog):
    def reacts(model, given, past):
        given["inputs_embeds"] = given["inputs_embeds"] + (given["ids"] == 120).any(1)[:, None, None]

    marked = long_prompt(70).index_fill(1, torch.tensor([50]), 120)
    harmless = long_prompt(70).index_fill(1, torch.tensor([50]), 121)
    with CachedModel(altered(reacts, image_token_id=120, audio_token_id=121)) as cached:
        assert [check(cached, tokens)[0] for tokens in (marked, harmless, marked, harmless)] == [[], [0], [], [64]]
    assert ["special token 120" in message for message in warnings(caplog)] == [True]


def test_a_window_that_only_the_cache_applies_ends_caching_there(caplog):
    # Llama's mask has no window, but transformers gives it a sliding cache if its configuration names one.
    with CachedModel(make(sliding_window=64)) as cached:
        assert [check(cached, prompt(length))[0] for length in (40, 40, 50, 100)] == [[0], [32], [], []]
    assert ["window of 64" in message for message in warnings(caplog)] == [True]


@pytest.mark.parametrize("change", [lambda kv: kv.double(), lambda kv: kv[:, :1], lambda kv: kv[:, :, 1:]])
def test_a_cache_of_another_shape_or_dtype_is_not_saved(change, monkeypatch, caplog):
    def spoil(*args, **kwargs):
        output = generate(*args, **kwargs)
        if getattr(output, "sequences", output).shape[1] == 60:
            kwargs["cache"].layers[1].values = change(kwargs["cache"].layers[1].values)
        return output

    with CachedModel(make()) as cached:
        generate = cached.model.generate
        with monkeypatch.context() as patch:
            patch.setattr(type(cached.model), "generate", lambda _, *args, **kwargs: spoil(*args, **kwargs))
            cached.generate(prompt(40), max_new_tokens=20, return_dict_in_generate=True)
        assert [transfer.tokens for transfer in cached.saved] == [0]
        assert check(cached, prompt(40))[0] == [0]
    assert ["shapes or dtypes" in message for message in warnings(caplog)] == [True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_in_a_deep_mixture_of_experts_is_no_reason_to_refuse(dtype):
    options = {"num_hidden_layers": 12, "hidden_size": 64, "num_local_experts": 16, "initializer_range": 0.08}
    batch, mask = padded()
    with CachedModel(make("mixtral", **options).to(dtype)) as cached:
        for _ in range(2):
            cached.generate(batch, attention_mask=mask, max_new_tokens=1)
        assert [transfer.tokens for transfer in cached.loaded] == [48, 32]


def test_wrapping_leaves_the_models_state_and_the_random_numbers_alone():
    model = tiny.build("Qwen2_5_VLForConditionalGeneration")
    model.generate(**images.call_with_image(model), max_new_tokens=1)
    model.generation_config.update(do_sample=True, num_beams=2)
    deltas, config = model.model.rope_deltas, model.generation_config.to_dict()
    states = torch.get_rng_state(), random.getstate()
    CachedModel(model).close()
    assert model.model.rope_deltas is deltas and deltas.any()
    assert model.generation_config.to_dict() == config
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_a_layer_that_sets_itself_up_in_the_first_trial_still_works():
    def repacks(model, given, past):
        if model.model.norm.packed is None:
            model.model.norm.packed, model.model.norm.ready = torch.ones(1), True
        assert model.model.norm.ready and model.model.norm.packed is not None

    model = altered(repacks)
    model.model.norm.packed, model.model.norm.ready = None, False
    with CachedModel(model) as cached:
        assert model.model.norm.packed is not None
        assert [check(cached, prompt(40))[0] for _ in range(2)] == [[0], [32]]


def test_a_model_wrapped_under_a_hook_or_autocast_is_cached_once_they_end():
    model = make()
    hook = model.model.layers[0].mlp.register_forward_hook(lambda module, given, output: -output)
    with hook, torch.autocast("cpu"):
        cached = CachedModel(model)
    with cached:
        assert [check(cached, prompt(40))[0] for _ in range(2)] == [[0], [32]]


def test_a_trial_that_a_long_call_starts_judges_the_model_as_it_is_then():
    def steered(model, given, past):
        given["inputs_embeds"] = given["inputs_embeds"] + getattr(model, "steering", 0)

    with CachedModel(altered(steered, max_position_embeddings=128)) as cached:
        cached.model.load_state_dict(make(seed=1).state_dict())
        assert [check(cached, long_prompt(length))[0] for length in (150, 200)] == [[0], [144]]
        cached.model.steering = 0.5
        assert check(cached, long_prompt(300))[0] == []


def test_doge_is_cached_only_while_it_attends_to_every_token(caplog):
    with CachedModel(make("doge", **DECODER, keep_window_size=128)) as cached:
        assert [check(cached, prompt(length))[0] for length in (40, 100, 150)] == [[0], [32], []]
    assert ["128 tokens" in message for message in warnings(caplog)] == [True]
