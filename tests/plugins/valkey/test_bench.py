import pytest

from kvconnector import BackendUnavailable
from kvconnector_redis.bench import contenders


@pytest.mark.parametrize(("kind", "size"), [("server", 4 << 20), ("cluster", 10_000)])
def test_each_baseline_reads_every_block_and_leaves_nothing(request, kind, size):
    servers = request.getfixturevalue(kind)
    with contenders([(0, size, size)], range(2)) as baselines:
        assert len(baselines) == 2
        for read in baselines.values():
            read()
        last = servers.names()[-1]
        for node in getattr(servers, "nodes", [servers]):
            if last in node.names():
                node.client.delete(last)
        for read in baselines.values():
            with pytest.raises(BackendUnavailable, match="needs room"):
                read()
    assert servers.names() == []
