"""The keys that the plugin derives are part of the stored format."""

import pytest
from sglang.srt.lora.lora_registry import LoRARef

from tests.format.golden import MODEL_FOLDER, saving_golden_keys
from tests.plugins.sglang.harness import serving, tokens

CASES = {
    "mha": {"ranks": 2, "rank": 1},
    "window and state": {"sides": ["swa", "mamba"]},
    "mla and indexer": {"kind": "mla", "sides": ["indexer"]},
    "adapter, draft and scales": {
        "options": {
            "lora_paths": [LoRARef(lora_name="name", lora_path=str(MODEL_FOLDER))],
            "speculative_draft_model_path": str(MODEL_FOLDER),
            "quantization_param_path": str(MODEL_FOLDER / "config.json"),
        }
    },
}


@pytest.mark.parametrize("case", CASES)
def test_pages_are_saved_under_the_golden_keys(case):
    # A server would choose its attention backend by the machine.
    options = {"attention_backend": "torch_native", **CASES[case].get("options", {})}
    with saving_golden_keys("sglang", case), serving(MODEL_FOLDER, **CASES[case] | {"options": options}) as rank:
        assert rank.backup(tokens(2)) == 2
