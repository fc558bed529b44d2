"""Key schemes as the commands load them: by entry point, without the engine, and whatever a plugin does wrong."""

import sys

import pytest

import kvconnector as kvc
from kvconnector.diagnose import engines
from tests.cli import put
from tests.cli.conftest import cli
from tests.cli.test_explain import checkpoint
from tests.support import Engine, chain, run
from tests.test_docs import examples

__all__ = ["cli"]

TOKENS = ("--token-ids", [*range(40)])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs `code` as the plugin of an engine called myengine, the way that a package would."""

    def install(code):
        (tmp_path / "myplugin.py").write_text(code)
        (info := tmp_path / "myengine-1.5.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: myengine\nVersion: 1.5\n")
        (info / "entry_points.txt").write_text("[kvconnector.engines]\nmyengine = myplugin:MyKeyScheme\n")
        monkeypatch.syspath_prepend(tmp_path)
        engines._schemes.cache_clear()

    yield install
    sys.modules.pop("myplugin", None)
    engines._schemes.cache_clear()


@pytest.fixture
def documented():
    (code,) = examples("writing-an-engine-plugin.md")
    return code


def test_the_documented_scheme_gives_explain_its_keys_and_doctor_its_version(cli, install, documented):
    install(documented)
    put(kvc.Prefix.from_tokens(range(32), 16, salt="tenant a"), engine=Engine(variant="myengine 1.5"))
    (row,) = cli("explain", "llama", *TOKENS, "--salt", "a", "--json").json["identities"]
    assert (row["engine"], row["prefix"]["stored_tokens"]) == ("myengine", 32)
    assert "  0 of 40 tokens stored" in cli("explain", "llama", *TOKENS, "--salt", "b").out
    # No tokenizer is needed to say this, and this model has none.
    assert "Unknown: myengine gives each adapter a random id" in cli("explain", "llama", "--prompt=a", "--lora=b").out
    assert {"name": "myengine", "version": "1.5"} in list(engines.plugins())


@pytest.mark.parametrize("code", ["import myengine_is_not_installed", "MyKeyScheme = dict"])
def test_a_scheme_that_cannot_be_loaded_is_named_and_breaks_no_command(cli, install, caplog, code):
    install(code)
    put(chain(2))
    assert "32 of 40 tokens stored" in cli("explain", "llama", *TOKENS).out
    assert cli("stats").status == 0
    assert caplog.text.count("the engine plugin 'myengine' cannot be loaded") == 1
    assert "vllm" in [plugin["name"] for plugin in engines.plugins()]


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ("MyKeyScheme.wrote", (None, "diverges")),
        ("MyKeyScheme.rules", ("myengine", "unknown")),
        ("request_prefix", ("myengine", "unknown")),
        ("MyKeyScheme.checkpoint_config", ("myengine", "complete")),
        ("MyKeyScheme.notes", ("myengine", "complete")),
    ],
)
def test_a_scheme_that_raises_costs_only_its_own_answer(cli, install, documented, tmp_path, broken, expected):
    install(f"{documented}\n{broken} = lambda *_, **__: 1 / 0\n")
    folder = checkpoint(tmp_path / "model")
    prefix = kvc.Prefix.from_tokens(range(32), 16, salt="tenant a")
    put(prefix, kvc.ModelIdentity.from_pretrained(folder), Engine(variant="myengine 1.5"))
    (row,) = cli("explain", folder, *TOKENS, "--salt", "a", "--json").json["identities"]
    assert (row["engine"], row["prefix"]["reason"]) == expected
    assert ("ZeroDivisionError" in row["prefix"]["explanation"]) == (expected[1] == "unknown")


def test_loading_the_schemes_imports_no_engine():
    code = """
from kvconnector.diagnose import engines
print(sorted(plugin["name"] for plugin in engines.plugins()))
print(sorted(sys.modules.keys() & {"fastdeploy", "paddle", "sglang", "torch", "transformers", "vllm"}))
"""
    assert run(code).splitlines() == ["['fastdeploy', 'sglang', 'transformers', 'vllm']", "[]"]
