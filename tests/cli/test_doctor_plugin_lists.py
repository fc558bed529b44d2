"""`doctor` names the remedy when an engine's list of plugins leaves kvconnector out."""

import pytest

from kvconnector.diagnose import plugin_lists


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("VLLM_PLUGINS", "lora_filesystem_resolver", "lora_filesystem_resolver,kvconnector"),
        ("VLLM_PLUGINS", "", "kvconnector"),
        ("VLLM_PLUGINS", "other, kvconnector", "other,kvconnector"),
        ("VLLM_PLUGINS", "other,kvconnector", None),
        ("FD_PLUGINS", "other", "other,kvconnector"),
        ("FD_PLUGINS", "other, kvconnector", None),
    ],
)
def test_doctor_gives_the_list_to_set(cli, monkeypatch, variable, value, remedy):
    monkeypatch.setenv(variable, value)
    said = [problem["message"] for problem in cli("doctor", "--json").json["problems"]]
    assert [text.split(": set ")[1] for text in said if variable in text] == [f"{variable}={remedy}"] * bool(remedy)


def test_it_is_an_error_only_where_vllm_is_installed(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert [next(plugin_lists.problems(installed))[0] for installed in (["vllm"], [])] == ["error", "warning"]
