"""A host pool that moves, or that reports sizes that cannot be right."""

import json
from pathlib import Path

import pytest
import torch

from tests.plugins.sglang.harness import kv_pools, serving, tokens

PROMPT = tokens(4)
MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: tensor.untyped_storage().resize_(2 * tensor.untyped_storage().nbytes()) and tensor,
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "shrunk in place": lambda tensor: tensor.resize_(1),
    "replaced": lambda tensor: tensor.clone(),
}


def on_the_heap(host):
    """SGLang maps its buffers, and torch cannot resize such memory."""
    host.kv_buffer = host.kv_buffer.clone()
    return host


@pytest.mark.parametrize("how", MOVES)
def test_a_pool_whose_buffer_has_moved_neither_saves_nor_loads(model, caplog, how):
    device, host = kv_pools()
    with serving(model, made=(device, on_the_heap(host))) as rank:
        assert rank.backup(PROMPT) == 4
        found, keys, old = rank.query(PROMPT), rank.keys(tokens(4, 1)), host.kv_buffer.detach()
        slots = rank.compute("kv", keys)
        before = old.clone()
        host.kv_buffer = MOVES[how](host.kv_buffer)
        assert (rank.write(tokens(4, 1), keys, slots), rank.read(found, slots)[0], rank.prefetch(PROMPT)) == (0, 0, 0)
        assert torch.equal(old.view(torch.uint8), before.view(torch.uint8))
    assert caplog.text.count("kv pool has moved") == 1
    with serving(model) as other:
        assert (other.prefetch(PROMPT), other.prefetch(tokens(4, 1))) == (4, 0)


def test_a_moved_pool_stays_out_after_a_flush_and_is_back_once_it_is_registered_again(model):
    with serving(model, sides=["mamba"]) as rank:
        assert rank.backup(PROMPT) == 4
        states = rank.hosts["mamba"]
        states.conv_buffer[0] = states.conv_buffer[0].clone()
        assert rank.prefetch(PROMPT) == 0
        rank.controller.mem_pool_host.clear()
        assert rank.prefetch(PROMPT) == 0
        rank.storage.register_mem_host_pool_v2(states, "mamba")
        assert rank.prefetch(PROMPT) == 4


@pytest.mark.parametrize("kind", ["mha", "mla"])
@pytest.mark.parametrize(("fault", "message"), [("short", "where its shape gives"), ("more", "inside its buffers")])
def test_a_pool_that_misreports_its_pages_is_refused(model, kind, fault, message):
    device, host = kv_pools(kind)
    report = host.get_page_buffer_meta
    if fault == "short":
        host.get_page_buffer_meta = lambda slots: (report(slots)[0], [size // 2 for size in report(slots)[1]])
    else:
        host.size += host.page_size
    with pytest.raises(ValueError, match=message), serving(model, made=(device, host)):
        pass


@pytest.mark.parametrize(
    ("config", "server", "fits"),
    [
        ({}, {}, True),
        ({"num_key_value_heads": 4}, {"ranks": 2}, True),
        ({"num_key_value_heads": 4}, {"ranks": 8, "heads": 1}, True),
        ({"num_hidden_layers": 6}, {"stages": 2}, True),
        ({"num_hidden_layers": 6}, {"options": {"json_model_override_args": '{"num_hidden_layers": 3}'}}, True),
        ({"num_hidden_layers": 6, "model_type": "qwen3_next"}, {}, True),
        ({"num_hidden_layers": 6}, {}, False),
        ({"num_key_value_heads": 4}, {}, False),
        ({"head_dim": 16}, {}, False),
    ],
    ids=str,
)
def test_a_pool_too_small_for_the_model_is_reported(model, caplog, config, server, fits):
    plain = {"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 64}
    Path(model, "config.json").write_text(json.dumps({"model_type": "llama", **plain, **config}))
    with serving(model, **server):
        assert ("config.json calls for" not in caplog.text) == fits
