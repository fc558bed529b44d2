"""The architectures that are known to be hard, and a seeded sample of the others. `make soak` runs them all."""

import json
import random

import pytest

from kvconnector_transformers import CachedModel, caches, probe
from tests.plugins.transformers import sweep, tiny
from tests.plugins.transformers.sweep import EXACT, REFUSED, UNCACHED, WRONG

QWEN_VL = "Qwen2_5_VLForConditionalGeneration"
PADDED = ("saved from a padded batch", "loaded into a padded batch")
HARD = {
    QWEN_VL: {"after an image": EXACT, "with a short sliding window": EXACT, "with dynamic rope scaling": REFUSED},
    "Gemma4ForConditionalGeneration": {"after an image": EXACT, "with a short sliding window": EXACT},
    "MllamaForConditionalGeneration": {"after an image": EXACT},
    "BloomForCausalLM": {},
    "BartForCausalLM": dict.fromkeys(PADDED, UNCACHED),
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_architecture_hits_exactly_wherever_it_can(name):
    result = sweep.examine(name)
    expected = dict.fromkeys(["alone", *PADDED], EXACT) | HARD[name]
    assert result.outcome == EXACT and expected.items() <= result.scenarios.items(), result


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(tiny.architectures().keys() - HARD.keys()), 6))
def test_a_sampled_architecture_is_exact_or_refused(name):
    result = sweep.examine(name)
    assert result.outcome in (EXACT, REFUSED), result


def test_the_sweep_finds_an_images_positions_in_a_hit(monkeypatch):
    monkeypatch.setattr(caches, "positions", lambda *_: None)
    monkeypatch.setattr(probe.Probe, "reset_state", lambda *_: None)
    notes = []
    assert sweep.run_scenarios(tiny.build(QWEN_VL), [sweep.Rig.after_an_image], notes) == {"after an image": WRONG}
    assert "logits are off" in notes[0]


@pytest.mark.parametrize(
    ("name", "suspect"),
    [
        (QWEN_VL, True),
        ("Llama4ForCausalLM", True),
        ("LlavaForConditionalGeneration", False),
        ("BartForCausalLM", False),
    ],
)
def test_only_architectures_whose_stored_blocks_may_be_wrong_have_other_keys(name, suspect):
    with CachedModel(tiny.build(name)) as cached:
        kernel = cached.config.get_text_config(decoder=True)._attn_implementation
        released = json.dumps(["transformers", kernel, "cpu", "torch.float32"])
        assert (cached._pages.cache.layout.variant != released) == suspect
