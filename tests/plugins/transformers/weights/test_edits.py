"""Edits to a model that show in neither its configuration nor the values of its weights."""

import copy
import functools
from collections import OrderedDict

import pytest
import torch
import transformers

from kvconnector_transformers import CachedModel
from kvconnector_transformers.weights.edits import Edits
from tests.plugins.transformers.test_generate import MODELS, check, make, prompt


def hits(model):
    with CachedModel(model) as cached:
        return [check(cached, prompt(40))[0] for _ in range(2)]


def tie_layer(model, source):
    model.model.layers[2].mlp = model.model.layers[source].mlp


def tie_weight(model, source):
    model.model.layers[2].self_attn.k_proj.weight = model.model.layers[source].self_attn.k_proj.weight


def swap_activation(model, which):
    model.model.layers[0].mlp.act_fn = [torch.nn.ReLU, torch.nn.Tanh][which]()


def scale_rope(model, which):
    model.model.rotary_emb.attention_scaling = 1.5 + which


def activate(model, function):
    mlp = model.model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = function


def torch_function(model, which):
    activate(model, [torch.nn.functional.relu, torch.tanh][which])


def partial_function(model, which):
    activate(model, functools.partial(torch.nn.functional.leaky_relu, negative_slope=0.5 + which))


def lambda_body(model, which):
    activate(model, [lambda hidden: hidden * 2, lambda hidden: hidden * 3][which])


def closure(model, which):
    activate(model, lambda hidden: hidden * (2 + which))


def global_variable(model, which):
    activate(model, eval("lambda hidden: hidden * GAINS[0]", {"GAINS": [2 + which]}))


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(hidden)


def lambda_in_a_custom_layer(model, which):
    model.model.layers[0].mlp.act_fn = Applying(
        [lambda hidden: hidden.sin(), lambda hidden: hidden.cos()][which]
    ).eval()


def append(model, **layers):
    layer = model.model.layers[0]
    layer.mlp = torch.nn.Sequential(OrderedDict(mlp=layer.mlp, **layers)).eval()


def added_layer(model, which):
    append(model, last=[torch.nn.ReLU, torch.nn.Tanh][which]())


def option_of_an_added_layer(model, which):
    append(model, last=torch.nn.Hardtanh(-1, 1 + which))


def order_of_added_layers(model, which):
    append(model, **dict([("a", torch.nn.Sigmoid()), ("b", torch.nn.Tanh())][:: 1 - 2 * which]))


def reordered_layers(model, which):
    """Swap two layers, and then their weights, so that only their places in the cache have changed."""
    weights, layers = copy.deepcopy(model.state_dict()), model.model.layers
    layers[which], layers[2] = layers[2], layers[which]
    model.load_state_dict(weights)


def text_option(model, which):
    model.model.layers[0].mlp.act_fn = torch.nn.GELU(["none", "tanh"][which])


def copied_configuration(model, which):
    model.model.config = copy.deepcopy(model.config)
    model.model.config.sliding_window = 500 + which


def replaced_method(model, which):
    mlp = model.model.layers[0].mlp
    mlp._call_impl = lambda hidden: mlp.forward(hidden) * (2 + which)


EDITS = [
    *(tie_layer, tie_weight, swap_activation, scale_rope, reordered_layers, text_option, copied_configuration),
    *(torch_function, partial_function, lambda_body, closure, global_variable, lambda_in_a_custom_layer),
    *(added_layer, option_of_an_added_layer, order_of_added_layers, replaced_method),
]


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_has_blocks_of_its_own(edit):
    def edited(which):
        edit(model := make(num_hidden_layers=4), which)
        return model

    assert hits(make(num_hidden_layers=4)) == hits(edited(0)) == hits(edited(1)) == [[0], [32]]
    assert hits(edited(0)) == [[32], [32]]


@pytest.mark.parametrize(
    ("kind", "path", "name", "value"),
    [
        ("gpt2", "transformer.h.0.attn", "reorder_and_upcast_attn", True),
        ("mixtral", "model.layers.0.mlp.gate", "top_k", 1),
    ],
)
def test_a_flag_or_an_integer_that_is_set_by_hand_misses_until_it_is_put_back(kind, path, name, value):
    with CachedModel(make(kind)) as cached:
        check(cached, prompt(40))
        layer = cached.model.get_submodule(path)
        usual = getattr(layer, name)
        setattr(layer, name, value)
        assert check(cached, prompt(40))[0] == [0]
        setattr(layer, name, usual)
        assert check(cached, prompt(70))[0] == [32]


class Clamped(transformers.LlamaForCausalLM):
    """An architecture from outside transformers, which also counts its calls."""

    def __init__(self, config, limit=1):
        super().__init__(config)
        self.calls = 0
        append(self, last=torch.nn.Hardtanh(-limit, limit))

    def count(self):
        self.calls += 1

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, **named):
        self.count()
        return super().forward(input_ids, attention_mask, position_ids, cache, **named)


class NeedsLimit(Clamped):
    def __init__(self, config, limit):
        super().__init__(config, limit)


def built(kind, limit):
    return kind(make().config, limit).eval()


@pytest.mark.parametrize("kind", [Clamped, NeedsLimit])
def test_another_architecture_is_told_apart_by_its_arguments_and_not_by_its_running_state(kind):
    assert hits(built(kind, 1)) == hits(built(kind, 2)) == [[0], [32]]
    assert hits(built(kind, 1)) == [[32], [32]]


def test_a_removed_layer_is_an_edit():
    model = built(Clamped, 1)
    assert hits(model) == [[0], [32]]
    del model.model.layers[0].mlp.last
    assert hits(model) == [[0], [32]]


@pytest.mark.parametrize("kind", MODELS)
def test_everyday_use_is_no_edit(kind, tmp_path):
    """Otherwise such a model would miss what version 0.1 stored for it."""
    make(kind).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16").float()
    model.config.pad_token_id = 7
    model.resize_token_embeddings(136, mean_resizing=False)
    model.set_attn_implementation("eager")
    model.activation_checkpointing_enable()
    model.generate(prompt(40), max_new_tokens=2, output_hidden_states=True)
    assert Edits(model).read() == {}


def test_a_replaced_forward_runs_without_the_store_until_it_is_put_back():
    with CachedModel(make()) as cached:
        check(cached, prompt(40))
        layer = cached.model.model.layers[0].mlp
        forward = layer.forward
        layer.forward = functools.wraps(forward)(lambda hidden: forward(hidden) + 3)
        assert check(cached, prompt(40))[0] == []
        layer.forward = forward
        assert check(cached, prompt(40))[0] == [32]


def test_assigning_another_model_to_the_wrapper_misses():
    with CachedModel(make()) as cached:
        check(cached, prompt(40))
        cached.model = make(seed=1)
        assert check(cached, prompt(70))[0] == [0]
    with CachedModel(make()) as cached:
        assert check(cached, prompt(70))[0] == [32]
