"""`kvconnector explain` against what this plugin really stores."""

import shutil
from pathlib import Path

import pytest
from vllm.config import LoRAConfig, ParallelConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest

from tests.cli.conftest import cli
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import model_config, prompt

__all__ = ["cli"]

TEXT = prompt(200)
EDITED = TEXT[:96] + prompt(40, seed=1)


def explained(cli, model, tokens, *arguments):
    identities = cli("explain", model, "--token-ids", tokens, *arguments, "--json").json["identities"]
    assert {(row["engine"], len(row["differences"])) for row in identities} == {("vllm", 0)}
    return min(row["prefix"]["stored_tokens"] for row in identities)


@pytest.mark.parametrize("kind", ["full", "mixed blocks"])
def test_explain_foretells_the_hit(cli, start, llama, kind):
    start(kind).run(TEXT, cache_salt="tenant")
    assert explained(cli, llama, TEXT) == 0
    assert explained(cli, llama, TEXT, "--salt", "tenant") == start(kind).run(TEXT, cache_salt="tenant") == 192


def test_explain_follows_the_chain_that_a_draft_moves_along(cli, start, llama, llama_config, tmp_path):
    speculation = SpeculativeConfig(
        method="eagle",
        model=models.checkpoint(tmp_path / "draft", seed=5),
        num_speculative_tokens=2,
        target_model_config=llama_config,
        target_parallel_config=ParallelConfig(),
    )
    start(speculative_config=speculation).run(TEXT)
    assert explained(cli, llama, EDITED) == start(speculative_config=speculation).run(EDITED) == 80


@pytest.mark.parametrize(
    ("options", "is_3d"), [({}, False), ({"lora_dtype": "float16", "enable_mixed_moe_lora_format": True}, True)]
)
def test_explain_finds_an_adapters_blocks_only_with_that_adapter(cli, start, llama, tmp_path, options, is_3d):
    folder, other = models.adapter(tmp_path / "a", seed=1), models.adapter(tmp_path / "b", seed=2)

    def run(tokens):
        request = LoRARequest("a", 1, folder, is_3d_lora_weight=is_3d)
        return start(lora_config=LoRAConfig(**options)).run(tokens, lora_request=request, cache_salt="tenant")

    run(TEXT)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert explained(cli, llama, TEXT, "--salt", "tenant") == explained(cli, llama, TEXT, "--lora", folder) == 0
    assert explained(cli, llama, TEXT, "--salt", "tenant", "--lora", other) == 0
    assert explained(cli, llama, TEXT, "--salt", "tenant", "--lora", f"any name={copy}") == 192
    assert explained(cli, llama, EDITED, "--salt", "tenant", "--lora", folder) == run(EDITED) == 96


def test_explain_takes_an_adapter_from_the_hubs_cache_under_the_stored_version(
    cli, start, llama, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--team--adapter"
    (repository / "snapshots").mkdir(parents=True)
    folder = models.adapter(repository / "snapshots" / ("0" * 40), seed=1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(Path(folder).name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    start(lora_config=LoRAConfig()).run(TEXT, lora_request=LoRARequest("a", 1, folder))
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "later")
    (row,) = cli("explain", llama, "--token-ids", TEXT, "--lora", "team/adapter", "--json").json["identities"]
    assert (row["prefix"]["stored_tokens"], row["differences"][0]["field"]) == (192, "weights_version")
    assert cli("explain", llama, "--token-ids", TEXT, "--lora", "team/other").fails_with("'team/other'", "Hub id")


def test_explain_names_a_change_to_the_models_configuration(cli, start, tmp_path):
    folder = models.checkpoint(tmp_path / "model")
    start(model=model_config(folder)).run(TEXT)
    config = Path(folder, "config.json")
    config.write_text(config.read_text().replace("{", '{"added": 5,', 1))
    assert "would miss it: added unset there and 5 here" in cli("explain", folder).out
