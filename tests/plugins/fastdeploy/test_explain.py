"""`kvconnector explain` against the blocks that the stand-in's transfer processes have stored."""

import pytest

import kvconnector as kvc
from kvconnector_fastdeploy import key_scheme
from tests.cli.conftest import cli
from tests.plugins.fastdeploy.engine import BLOCK, serving, tokens

__all__ = ["cli"]


@pytest.fixture
def explained(cli, model):
    def explain(token_ids, *arguments):
        rows = cli("explain", model, "--token-ids", token_ids, *arguments, "--json").json["identities"]
        assert {(row["engine"], len(row["differences"])) for row in rows} == {("fastdeploy", 0)}
        return [row["prefix"]["stored_tokens"] for row in rows]

    return explain


@pytest.mark.parametrize("name", ["mooncake", "attention_store"])
def test_explain_foretells_each_ranks_hit(model, explained, name):
    edited = tokens(5)[: 3 * BLOCK] + tokens(2, name=1)
    with serving(model, name) as engine:
        engine.write(tokens(5))
        assert explained(edited) == [engine.read(edited) * BLOCK] * 2 == [3 * BLOCK] * 2
    assert explained(tokens(5, name=1)) == [0, 0]
    assert explained(tokens(5), "--lora", "adapter") == [None, None]
    (model / "version.yaml").write_text("version: RL-STEP12-1700000000-abcd")
    assert explained(tokens(5)) == [None if name == "mooncake" else 5 * BLOCK] * 2


def test_the_block_hashes_are_those_of_fastdeploys_get_hash_str():
    hashes = (
        "a9da410d139726dcdc1faa54c1add82ce9b2b5c23cbe03fca59c4da3651b69d2",
        "5bfb11f5b2aa3e3af87860cce4826be90b31b2692ec0eff218e64e8609d6eb91",
    )
    expected = kvc.Prefix.from_hashes([f"prefix_{value}_1" for value in hashes], 4)
    assert key_scheme._hashed_prefix("1", 4, range(1, 10), 4) == expected
