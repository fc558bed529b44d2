"""Edits to a model that show in neither its configuration nor the values of its weights."""

import functools

import pytest
import torch

from kvconnector_transformers import CachedModel
from tests.plugins.transformers.test_generate import check, make, prompt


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


@pytest.mark.parametrize("edit", [tie_layer, tie_weight, swap_activation, scale_rope])
def test_each_edit_has_blocks_of_its_own(edit):
    def edited(which):
        edit(model := make(num_hidden_layers=4), which)
        return model

    assert hits(make(num_hidden_layers=4)) == hits(edited(0)) == hits(edited(1)) == [[0], [32]]
    assert hits(edited(0)) == [[32], [32]]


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
