"""`kvconnector explain` against what this plugin really stores."""

import pytest
from vllm.config import ParallelConfig, SpeculativeConfig

from tests.cli.conftest import cli
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import prompt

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
