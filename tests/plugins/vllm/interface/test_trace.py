"""KVC_TRACE_FILE under vLLM's scheduler."""

import pytest

from kvconnector.cli.replay import prompt_hits, trace
from tests.plugins.vllm.interface.kinds import BLOCK
from tests.plugins.vllm.interface.rig import prompt


@pytest.mark.parametrize("ranks", [1, 8])
def test_each_request_has_one_line_even_if_vllms_own_cache_served_it(start, monkeypatch, tmp_path, ranks):
    monkeypatch.setenv("KVC_TRACE_FILE", str(path := tmp_path / "trace"))
    options = {"caching": True, "chunk": 64, "adjust": lambda config: vars(config.parallel_config).update(sizes)}
    sizes, text = {"tensor_parallel_size": ranks, "world_size": ranks}, prompt(200)
    first = start(**options)
    assert len(first.workers) == ranks
    name = first.add(text, 40)
    first.drain()
    assert first.run(text) == 0  # from vLLM's own cache
    first.abort(first.add(prompt(100, seed=1)))
    first.drain()
    first.close()
    second = start(**options)
    assert second.run([*text, *first.generated[name], *prompt(20, seed=2)]) == 239 // BLOCK * BLOCK
    second.close()
    read = trace.read(path)
    assert read.block_tokens == BLOCK
    assert read.prompt_blocks == [200 // BLOCK, 200 // BLOCK, 260 // BLOCK]
    assert list(map(len, read.chains)) == [239 // BLOCK, 201 // BLOCK, 261 // BLOCK]
    assert prompt_hits.ceiling(read) == (200 // BLOCK + 239 // BLOCK) / sum(read.prompt_blocks)
