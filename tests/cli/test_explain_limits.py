"""`explain` refuses a prompt beyond its limits, and its work grows linearly with the stored identities."""

import io
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvconnector as kvc
from kvconnector.diagnose import explanation, prompts
from kvconnector.keys.layout import Layout, Piece
from kvconnector.keys.scope import Scope
from kvconnector.keys.weights import checkpoint
from kvconnector.settings import Settings
from tests.cli import LLAMA


def scope(model=LLAMA, version=None, **layout):
    return Scope("default", model, version, Layout(16, (Piece("uint8", 1, (64,), ()),), **layout))


def explain(monkeypatch, scopes, *names):
    monkeypatch.setattr(explanation, "stored_scopes", lambda *_: scopes)
    return explanation.explain(names, None, False, explanation.request_options(None, None, None), Settings.load())


@pytest.mark.parametrize("names", [["llama"], ["llama", "llama"]], ids=["one name", "two"])
@pytest.mark.parametrize(
    "make",
    [
        lambda number: scope(kvc.ModelIdentity(f"weights {number}", name="llama")),
        lambda number: scope(variant=str(number)),
    ],
    ids=["weights", "layouts"],
)
def test_ten_times_the_identities_take_ten_times_the_calls(monkeypatch, make, names):
    def calls(count):
        scopes, events = [make(number) for number in range(count)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            answer = explain(monkeypatch, scopes, *names)
        finally:
            sys.setprofile(None)
        assert len(answer.comparisons) == count - (len(names) == 1)
        return len(events)

    calls(1)
    assert calls(500) < 12 * calls(50)


def test_shards_and_cache_groups_of_one_engine_are_not_compared(monkeypatch):
    scopes = [scope(variant=variant, group=group, shard=shard) for variant in "ab" for group in "fw" for shard in "01"]
    answer = explain(monkeypatch, scopes, "llama")
    assert [[each["field"] for each in pair["differences"]] for pair in answer.comparisons] == [["variant"]]
    assert answer.spans_several_scopes


def test_the_weights_are_read_once_for_any_number_of_versions(monkeypatch, tmp_path):
    save_file({"weight": np.zeros(4)}, tmp_path / "model.safetensors")
    identities = {version: kvc.ModelIdentity.from_pretrained(tmp_path, weights_version=version) for version in "abcdef"}
    scopes = [scope(kvc.ModelIdentity(model.weights), version) for version, model in identities.items()]
    reads, read = [], checkpoint.full_digests
    monkeypatch.setattr(checkpoint, "full_digests", lambda path: reads.append(path) or read(path))
    assert len(explain(monkeypatch, scopes, str(tmp_path)).findings) == 6
    assert len(reads) == 1


def test_a_prompt_file_may_reach_its_limit_and_not_pass_it(cli, tmp_path):
    (path := tmp_path / "prompt").write_bytes(b"a" * (4 << 20))
    assert len(prompts.read(None, str(path), None, False)) == 4 << 20
    path.write_bytes(b"a" * ((4 << 20) + 1))
    assert cli("explain", "llama", "--prompt-file", path).fails_with("--prompt-file", "4 MiB limit")
    assert cli("explain", "llama", "--prompt-file", "/dev/zero").fails_with("4 MiB limit")


def test_many_token_ids_are_read_whole_up_to_the_limit(cli, monkeypatch):
    text = str(ids := list(range(50_000)))
    monkeypatch.setattr(prompts, "MAX_TOKENS", len(ids))
    assert prompts.read(None, None, text, False).ids == ids
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(str([*ids, 1]).encode())))
    assert cli("explain", "llama", "--token-ids", "-").fails_with("over 50,000 tokens")
