"""KVC_TRACE_FILE with the token-based store."""

from kvconnector.cli.replay import trace
from tests.plugins.fastdeploy.test_tokens import Layered


def test_each_query_is_one_line_with_the_blocks_that_are_written_after_it(model, monkeypatch, tmp_path):
    monkeypatch.setenv("KVC_TRACE_FILE", str(tmp_path / "trace"))
    monkeypatch.setenv("AS_WRITE_SLICE_BLOCK_NUM", "2")
    one = Layered(model)
    assert (one.query(5), one.write(7), one.query(9, 2), one.read(7, 2), one.write(10, 7)) == (0, 7, 5, 5, 3)
    one.store.close()
    read = trace.read(tmp_path / "trace")
    assert (read.prompt_blocks, list(map(len, read.chains))) == ([5, 9], [7, 10])
