import re

import pytest

from kvconnector.settings import Settings
from tests.support import ROOT, run
from tests.testing.entry_points import register

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_every_page_with_python_has_a_test():
    tested = {"api.md", "conformance.md", "mooncake.md", "transformers.md", "vllm.md", "writing-a-backend.md"}
    tested.add("writing-an-engine-plugin.md")  # in tests/diagnose/test_engines.py
    assert {page.name for page in PAGES if "```python" in page.read_text()} == tested


def test_the_documented_backend_passes_the_documented_suite(tmp_path, monkeypatch):
    """It keeps its blocks in one process, so only the tests that need no other are run."""
    (tmp_path / "mystore.py").write_text("\n".join(examples("writing-a-backend.md")))
    register(tmp_path, {"mystore": "mystore:MyBackend"})
    server = "@pytest.fixture\ndef server():\n    return type('Server', (), {'url': 'none'})\n"
    (tmp_path / "test_mystore.py").write_text("\n".join([*examples("conformance.md"), server]))
    monkeypatch.setenv("MYSTORE_POOL_SIZE", "1 GB")
    code = "import pytest; os.chdir(sys.argv[1]); sys.exit(pytest.main(['-q', '-k', 'gap or removal']))"
    assert re.search(r"\b[2-9] passed", run(code, tmp_path))


@pytest.mark.parametrize("page", ["api.md", "transformers.md"])
def test_a_pages_example_runs(page):
    (example,) = examples(page)
    assert "assert" in example
    run(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_setting_is_documented():
    documented = set(re.findall(r"`KVC_([A-Z0-9_]+)`", (ROOT / "docs/settings.md").read_text()))
    assert documented == {name.upper() for name in Settings.model_fields}
