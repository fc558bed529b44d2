"""Models that differ in one weight miss each other, and the same model hits, however its weights are held."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from optimum import quanto
from torch.nn.utils import parametrizations, parametrize
from torchao import quantization as torchao

import kvconnector as kvc
from kvconnector_transformers import CachedModel
from kvconnector_transformers.weights.identity import Weights

# On some CPUs, importing bitsandbytes fetches a kernel from the Hub if it can import `kernels`.
with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    import bitsandbytes  # noqa: F401
    import peft
    import peft.helpers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

PROMPT = torch.arange(3, 43)[None]
LOGITS = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def llama(edit=0, vocab_size=128, **options):
    """Return a tiny model in which `edit` is added to one element of one matrix, which no sample covers."""
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.2, eos_token_id=None, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    attention(model).k_proj.weight.data[10, 5] += edit
    return model


def attention(model):
    return next(module for module in model.modules() if hasattr(module, "k_proj"))


def loaded(cached, tokens=PROMPT, plain=None):
    """Return how many tokens a call loads, after comparing its logits with those of the plain model."""
    output = cached.generate(tokens, **LOGITS)
    expected = (plain or cached.model).generate(tokens, **LOGITS)
    torch.testing.assert_close(output.logits, expected.logits, atol=2e-3, rtol=2e-3)
    return cached.loaded[0].tokens


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def dynamic(model, dtype):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=dtype)


def with_torchao(model, config):
    torchao.quantize_(model.model.layers, config)
    return model


def with_quanto(model):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
    return model


def with_bitsandbytes(model, folder, **options):
    return reloaded(model, folder, quantization_config=transformers.BitsAndBytesConfig(**options))


def nf4(model, folder):
    return with_bitsandbytes(
        model, folder, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )


def int8(model, folder, outliers=0.0):
    return with_bitsandbytes(model, folder, load_in_8bit=True, llm_int8_threshold=outliers)


def on_disk(model, folder):
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "lm_head": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    return reloaded(model, folder, device_map=places, offload_folder=folder / "offloaded")


def lora(**options):
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options)


def edit_adapter(model, edit):
    attention(model).k_proj.lora_B.default.weight.data[10, 5] += edit
    return model.eval()


def added(model, config):
    model.add_adapter(config)
    return model


class Holding(torch.nn.Module):
    """A projection whose matrix is not a parameter: `hold` puts it somewhere, and `fetch` gets it back."""

    def __init__(self, weight, hold, fetch):
        super().__init__()
        self.held, self.fetch, self.gain = hold(weight.detach()), fetch, 1.0

    def forward(self, hidden):
        return self.gain * hidden @ self.fetch(self.held).T


def holding(model, hold=lambda weight: weight, fetch=lambda held: held):
    attention(model).k_proj = Holding(attention(model).k_proj.weight, hold, fetch).eval()
    return model


def as_attribute(model, buffer=False):
    layer = attention(model).k_proj
    weight = layer._parameters.pop("weight").detach()
    if buffer:
        layer.register_buffer("weight", weight, persistent=False)
    else:
        layer.weight = weight
    return model


def with_gain(model, edit):
    attention(model).k_proj.gain += edit
    return model


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, weight):
        return weight * self.factor


def parametrized(model, edit):
    parametrize.register_parametrization(attention(model).k_proj, "weight", Scaled(1 + edit))
    return model


def normed(model):
    parametrizations.weight_norm(attention(model).k_proj)
    return model


# Each gives another model for an edit of 0 and of 1, and may write in a folder.
HELD = {
    "parameter": lambda edit, _: llama(edit),
    "non-persistent buffer": lambda edit, _: as_attribute(llama(edit), buffer=True),
    "attribute": lambda edit, _: as_attribute(llama(edit)),
    "containers": lambda edit, _: holding(
        llama(edit), lambda weight: {"a": [SimpleNamespace(b=weight)]}, lambda held: held["a"][0].b
    ),
    "closure": lambda edit, _: holding(llama(edit), lambda weight: lambda: weight, lambda held: held()),
    "array": lambda edit, _: holding(llama(edit), torch.Tensor.numpy, torch.from_numpy),
    "unregistered module": lambda edit, _: holding(
        llama(edit), lambda weight: [torch.nn.Embedding.from_pretrained(weight)], lambda held: held[0].weight
    ),
    "number in a custom module": lambda edit, _: with_gain(holding(llama()), edit),
    "parametrization": lambda edit, _: parametrized(llama(), edit),
    "weight norm": lambda edit, _: normed(llama(edit)),
    "torch float16": lambda edit, _: dynamic(llama(edit), torch.float16),
    "torchao int8": lambda edit, _: with_torchao(llama(edit), torchao.Int8WeightOnlyConfig()),
    "torchao float8": lambda edit, _: with_torchao(llama(edit), torchao.Float8WeightOnlyConfig()),
    "torchao int4": lambda edit, _: with_torchao(llama(edit), torchao.IntxWeightOnlyConfig(weight_dtype=torch.int4)),
    "quanto int8": lambda edit, _: with_quanto(llama(edit)),
    "bitsandbytes nf4": lambda edit, folder: nf4(llama(edit), folder),
    "bitsandbytes int8": lambda edit, folder: int8(llama(edit), folder),
    "offloaded to the host": lambda edit, _: accelerate.cpu_offload(llama(edit), "cpu"),
    "offloaded to files": lambda edit, folder: accelerate.disk_offload(llama(edit), folder, "cpu", True),
    "left in the checkpoint": lambda edit, folder: on_disk(llama(edit), folder),
    "PeftModel": lambda edit, _: edit_adapter(peft.get_peft_model(llama(), lora(task_type="CAUSAL_LM")), edit),
    "add_adapter": lambda edit, _: edit_adapter(added(llama(), lora()), edit),
    "adapter's alpha": lambda edit, _: peft.get_peft_model(llama(), lora(lora_alpha=8 + edit)).eval(),
}


@pytest.mark.parametrize("kind", HELD)
def test_the_same_model_hits_and_one_with_another_weight_misses(kind, tmp_path):
    model, other, same = (HELD[kind](edit, tmp_path / str(place)) for place, edit in enumerate([0, 1, 0]))
    with CachedModel(model) as cached:
        assert [loaded(cached), loaded(cached)] == [0, 32]
    with CachedModel(other) as cached:
        assert loaded(cached) == 0
    assert Weights(same, {}).identity == Weights(model, {}).identity


def identities(folder):
    return {kind: Weights(build(0, Path(folder, kind)), {}).identity.weights for kind, build in HELD.items()}


def test_another_process_gets_the_same_identities(tmp_path):
    code = f"import json; from {__name__} import identities; print(json.dumps(identities({str(tmp_path / 'b')!r})))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as child:
        assert identities(tmp_path / "a") == json.loads(child.communicate()[0].splitlines()[-1])


@pytest.mark.parametrize("fingerprint", ["auto", "full", "sampled"])
def test_an_ordinary_model_is_identified_by_its_parameters_and_buffers_alone(fingerprint, tmp_path):
    model = normed(reloaded(llama(tie_word_embeddings=True), tmp_path))
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    config = json.loads(model.config.to_json_string(use_diff=False))
    expected = kvc.ModelIdentity.from_tensors(tensors, config=config, fingerprint=fingerprint)
    assert Weights(model, {"fingerprint": fingerprint}).identity == expected


def test_the_layers_of_a_custom_architecture_are_described_by_its_configuration():
    class OwnConfig(transformers.LlamaConfig):
        pass

    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            attention(self).k_proj = Leaving(attention(self).k_proj, lambda *_: 0)

    config = llama().config
    config.__class__ = OwnConfig
    model = Own(config).eval()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = Weights(model, {})
    assert weights.identity.weights == kvc.ModelIdentity.from_tensors(tensors).weights
    attention(model).k_proj.leave = lambda *_: 1
    assert weights.refresh()


@pytest.mark.parametrize("tied", [False, True])
def test_offloading_leaves_the_identity_alone(tied, tmp_path):
    def plain():
        return reloaded(llama(tie_word_embeddings=tied), tmp_path / "plain")

    models = [plain(), accelerate.cpu_offload(plain(), "cpu"), accelerate.disk_offload(plain(), tmp_path / "a", "cpu")]
    models.append(on_disk(llama(tie_word_embeddings=tied), tmp_path / "b"))
    assert len({Weights(model, {}).identity for model in models}) == 1


def test_offloaded_int8_rows_count_with_their_scales(tmp_path):
    models = [int8(llama(), tmp_path) for _ in range(3)]
    attention(models[2]).k_proj.weight.SCB[10] *= 2
    first, same, other = (Weights(accelerate.cpu_offload(model, "cpu"), {}).identity for model in models)
    assert first == same != other


def quantized_state(model):
    return attention(model).k_proj.weight.quant_state


def set_packed(model):
    attention(model).k_proj.load_state_dict(attention(dynamic(llama(1), torch.qint8)).k_proj.state_dict())


def with_bias(*_):
    return dynamic(llama(attention_bias=True), torch.qint8)


def offloaded_matrix(model):
    return attention(model).k_proj._hf_hook.weights_map["weight"]


def overwrite_file(model):
    folder = attention(model).k_proj._hf_hook.weights_map.dataset.save_folder
    with open(Path(folder, "model.layers.0.self_attn.k_proj.weight.dat"), "r+b") as file:
        file.seek(2600)
        file.write(b"\1")


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (HELD["parameter"], lambda model: model.model.embed_tokens.weight.data[10, 5].add_(1e-6)),
        (HELD["parameter"], lambda model: model.model.rotary_emb.inv_freq.data[3].mul_(2)),
        (HELD["parameter"], lambda model: setattr(attention(model), "steering", torch.ones(4))),
        (HELD["parameter"], lambda model: setattr(model.config, "rms_norm_eps", 0.1)),
        (HELD["attribute"], lambda model: attention(model).k_proj.weight.data[10].neg_()),
        (with_bias, lambda model: attention(model).k_proj.bias().data[3].add_(1)),
        (lambda *_: dynamic(llama(), torch.qint8), set_packed),
        (HELD["torchao int8"], lambda model: attention(model).k_proj.weight.scale.data[10].mul_(2)),
        (HELD["quanto int8"], lambda model: attention(model).k_proj.weight._scale.data[10].mul_(2)),
        (HELD["bitsandbytes nf4"], lambda model: quantized_state(model).absmax.view(-1)[10].add_(1)),
        (lambda _, folder: int8(llama(), folder, 1.0), lambda model: attention(model).k_proj.state.SCB[10].mul_(2)),
        (HELD["offloaded to the host"], lambda model: offloaded_matrix(model).data[10, 5].add_(1)),
        (HELD["offloaded to files"], overwrite_file),
    ],
    ids="element buffer new-tensor config attribute bias repacked torchao quanto nf4 int8 host file".split(),  # noqa: SIM905
)
def test_running_the_model_is_no_change_but_any_edit_is(build, change, tmp_path):
    weights = Weights(model := build(0, tmp_path), {})
    model.generate(PROMPT, max_new_tokens=2)
    assert not weights.refresh()
    change(model)
    assert [weights.refresh(), weights.refresh()] == [True, False]


def test_an_edit_through_data_misses_and_undoing_it_hits_again():
    with CachedModel(model := llama(vocab_size=1024)) as cached:
        rows = model.model.embed_tokens.weight.data[10:12]
        found = [loaded(cached)]
        for change in [rows.neg_, rows.neg_, lambda: rows.copy_(rows.flip(0)), lambda: rows.copy_(rows.flip(0))]:
            change()
            found.append(loaded(cached))
    assert found == [0, 0, 32, 0, 32]


def test_a_sampled_fingerprint_reads_every_byte_only_after_an_edit_that_its_samples_missed():
    weights = Weights(model := llama(), {"fingerprint": "sampled"})
    assert weights.identity == Weights(llama(1), {"fingerprint": "sampled"}).identity
    with torch.no_grad():
        attention(model).k_proj.weight[10, 5] += 1
    assert [weights.refresh(), weights.refresh()] == [True, False]
    assert weights.identity == Weights(llama(1), {"fingerprint": "full"}).identity


def test_each_state_of_a_peft_model_has_its_own_blocks():
    model = peft.get_peft_model(llama(), lora(task_type="CAUSAL_LM"))
    model.add_adapter("other", lora(task_type="CAUSAL_LM"))
    with CachedModel(model.eval()) as cached:
        for expected in 0, 32:
            assert loaded(cached) == expected
            with model.disable_adapter():
                assert loaded(cached) == expected
            with peft.helpers.rescale_adapter_scale(model, 0.5):
                assert loaded(cached) == expected
            model.set_adapter("other")
            assert loaded(cached) == expected
            model.base_model.set_adapter(["default", "other"])
            assert loaded(cached) == expected
            model.set_adapter("default")
        model.merge_adapter()
        assert [loaded(cached), loaded(cached)] == [0, 32]


def test_adapters_that_transformers_loads_are_followed(tmp_path):
    for seed, name in enumerate("ab"):
        edit_adapter(peft.get_peft_model(llama(), lora()), seed).save_pretrained(tmp_path / name)
    with CachedModel(model := llama()) as cached:
        assert loaded(cached) == 0
        for name in "ab":
            model.load_adapter(str(tmp_path / name), name)
        for expected in 0, 32:
            for change in lambda: model.set_adapter("a"), lambda: model.set_adapter("b"), model.disable_adapters:
                change()
                assert loaded(cached) == expected
            model.enable_adapters()


def test_an_adapter_that_still_drops_out_does_not_share_with_one_that_does_not():
    weights = Weights(model := added(llama(), lora(lora_dropout=0.5)), {})
    attention(model).k_proj.lora_dropout.eval()
    weights.refresh()
    attention(model).k_proj.lora_dropout.train()
    assert weights.refresh()


class Leaving(torch.nn.Module):
    """Wraps a projection, and leaves state behind as `leave(self, hidden)` says, whose result is added to its input."""

    def __init__(self, inner, leave):
        super().__init__()
        self.inner, self.leave, self.table, self.length = inner, leave, None, 0

    def forward(self, hidden):
        return self.inner(hidden + self.leave(self, hidden))


def leaving(leave):
    model = llama()
    attention(model).k_proj = Leaving(attention(model).k_proj, leave).eval()
    return model


def scratch(layer, hidden):
    layer.table = hidden.clone()
    return 0


def lazy_table(layer, hidden):
    if layer.table is None:
        layer.table = torch.arange(64.0).cos()
    return layer.table


def growing_table(layer, hidden):
    if hidden.shape[1] > layer.length:
        layer.length = hidden.shape[1]
        layer.table = torch.arange(float(layer.length))[:, None].repeat(1, 64)
    return layer.table[1]


def memory(layer, hidden):
    layer.table = hidden[0] if layer.table is None else torch.cat([layer.table, hidden[0]])
    return layer.table.mean(0)


def running_mean(layer, hidden):
    layer.table = hidden.mean() + (0 if layer.table is None else layer.table)
    return layer.table


@pytest.mark.parametrize("leave", [scratch, lazy_table, growing_table])
def test_state_that_does_not_reach_the_next_call_costs_no_hit(leave):
    long, plain = torch.arange(3, 120).repeat(3)[None], leaving(leave)
    with CachedModel(leaving(leave)) as cached:
        assert [loaded(cached, tokens, plain) for tokens in (PROMPT, long, long, PROMPT)] == [0, 32, 336, 32]
    with CachedModel(leaving(leave)) as cached:
        assert loaded(cached, long, plain) == 336


@pytest.mark.parametrize("leave", [memory, running_mean])
def test_state_that_reaches_the_next_call_is_a_change(leave):
    weights = Weights(model := leaving(leave), {})
    with weights.generating():
        model.generate(PROMPT, max_new_tokens=1)
    assert weights.refresh()


def test_a_table_that_somebody_else_extends_or_edits_is_a_change():
    weights = Weights(model := leaving(growing_table), {})
    layer = attention(model).k_proj
    layer.table = torch.cat([layer.table, torch.full((1, 64), 2.0)])
    with weights.generating():
        model(PROMPT[:, :2])
    assert weights.refresh()
    with weights.generating():
        model(PROMPT)
    assert not weights.refresh()
    layer.table.data[30, 0] += 1
    assert weights.refresh()


def test_a_scratch_tensor_that_becomes_a_weight_counts():
    weights = Weights(model := leaving(scratch), {})
    layer = attention(model).k_proj
    layer.leave, layer.table = lazy_table, torch.zeros(64)
    weights.refresh()
    layer.table[3] = 1
    assert weights.refresh()


def test_the_positions_that_a_call_with_an_image_leaves_are_no_change():
    weights = Weights(model := llama(), {})
    model.model.rope_deltas = torch.tensor([[-12]])
    assert not weights.refresh()


def without_data(_):
    attention(model := llama()).k_proj.to("meta")
    return model


def without_files(folder):
    model = accelerate.disk_offload(llama(), folder, "cpu")
    (folder / "model.layers.0.self_attn.k_proj.weight.dat").unlink()
    return model


def with_handle(_):
    attention(model := holding(llama())).k_proj.handle = memoryview(b"weights")
    return model


def adapted(config):
    return lambda _: peft.get_peft_model(llama(), config).eval()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (without_data, "k_proj.weight.*meta device"),
        (without_files, "offloaded weight.*k_proj.weight.*cannot be read"),
        (with_handle, "k_proj.handle.*cannot be read"),
        (adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "virtual tokens"),
        (adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "virtual tokens"),
        (adapted(lora(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8])), "later in the prompt"),
    ],
    ids=["meta", "file gone", "opaque", "prompt tuning", "prefix tuning", "activated LoRA"],
)
def test_what_cannot_be_identified_is_refused_by_name(build, message, tmp_path):
    with pytest.raises(kvc.ConfigError, match=message):
        CachedModel(build(tmp_path))
