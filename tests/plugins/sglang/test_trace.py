"""KVC_TRACE_FILE under SGLang, which shows its storage no whole request."""

from kvconnector_sglang import storage
from tests.plugins.sglang.harness import serving


def test_the_trace_file_is_ignored_with_a_warning(model, monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr(storage.logger, "warning", warnings.append)
    monkeypatch.setenv("KVC_TRACE_FILE", str(tmp_path / "trace"))
    with serving(model) as rank:
        assert rank.storage._store._session.trace is None
    assert sum("ignores KVC_TRACE_FILE" in warning for warning in warnings) == 1
