"""The keys that the plugin derives are part of the stored format."""

import shutil

import pytest
import torch
from vllm.config import LoRAConfig, ParallelConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.format.golden import MODEL_CONFIG, MODEL_FOLDER, saving_golden_keys
from tests.plugins.vllm.interface.kinds import latent
from tests.plugins.vllm.interface.rig import model_config

TEXT = list(range(2, 42))
IMAGE = {"mm_features": [MultiModalFeatureSpec(None, "image", "ab" * 32, PlaceholderRange(18, 5))]}


@pytest.fixture(scope="module")
def committed():
    return model_config(MODEL_FOLDER)


@pytest.fixture
def engine(start, committed, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.worker.caches.get_conv_state_layout", lambda: "SD")  # vLLM chooses by the CPU

    def without_defaults(config):
        """The defaults that transformers adds to a configuration vary with its version."""
        draft = config.speculative_config and config.speculative_config.draft_model_config
        for model in filter(None, (config.model_config, draft)):
            model.hf_config.to_dict = lambda: dict(MODEL_CONFIG)

    def engine(*arguments, **options):
        rig = start(*arguments, model=committed, adjust=without_defaults, **options)
        rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
        return rig

    return engine


@pytest.mark.parametrize(
    ("case", "layers", "ranks"),
    [("two ranks", "full", 2), ("sliding", "sliding", 1), ("mamba", "mamba", 1), ("mla", [latent()], 2)],
)
def test_each_kind_of_cache_is_saved_under_the_golden_keys(engine, case, layers, ranks):
    with saving_golden_keys("vllm", case):
        engine(layers, parallel={"tensor_parallel_size": ranks}).run(TEXT)


@pytest.mark.parametrize("case", ["salt", "image", "embeddings", "adapter"])
def test_each_kind_of_request_is_saved_under_the_golden_keys(engine, case, tmp_path):
    shutil.copy(MODEL_FOLDER / "model.safetensors", tmp_path / "adapter_model.safetensors")
    fields = {
        "salt": {"cache_salt": "tenant"},
        "image": IMAGE,
        "embeddings": {"prompt_embeds": torch.arange(160.0).view(40, 4)},
        "adapter": {"lora_request": LoRARequest("name", 1, str(tmp_path))},
    }[case]
    with saving_golden_keys("vllm", case):
        engine(lora_config=LoRAConfig()).run(None if case == "embeddings" else TEXT, **fields)


def test_blocks_with_a_drafts_layer_are_saved_under_the_golden_keys(engine, committed):
    speculation = SpeculativeConfig(
        method="eagle",
        model=str(MODEL_FOLDER),
        num_speculative_tokens=2,
        target_model_config=committed,
        target_parallel_config=ParallelConfig(),
    )
    with saving_golden_keys("vllm", "draft"):
        engine(speculative_config=speculation).run(TEXT, **IMAGE)
