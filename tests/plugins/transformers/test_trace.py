"""KVC_TRACE_FILE under `CachedModel`."""

from kvconnector.cli.replay import prompt_hits, trace
from kvconnector_transformers import CachedModel
from tests.plugins.transformers.test_generate import make, prompt


def test_each_generate_is_one_line_with_its_generated_blocks(tmp_path):
    with CachedModel(make(), trace_file=tmp_path / "trace") as cached:
        answer = cached.generate(prompt(70), min_new_tokens=30, max_new_tokens=30)
        cached.generate(prompt(70), max_new_tokens=1)
        cached.generate(answer, max_new_tokens=1)
        assert cached.loaded[0].blocks == 6
    read = trace.read(tmp_path / "trace")
    assert (read.prompt_blocks, list(map(len, read.chains))) == ([4, 4, 6], [6, 4, 6])
    assert prompt_hits.ceiling(read) == (4 + 6) / 14
