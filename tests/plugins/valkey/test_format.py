import numpy as np

import kvconnector as kvc
from tests.format.cases import MODEL, split_block, tokens
from tests.format.test_stores_v2 import values_in


def test_a_block_that_a_release_stored_in_parts_still_loads(server):
    server.client.mset(values := values_in("valkey.zip"))
    assert sum("{" in name for name in values) == 4
    cache, memory = split_block()
    memory[:] = 0
    with kvc.connect(MODEL, cache) as connector:
        assert connector.load(tokens(1), [0]).blocks == 1
    assert np.array_equal(memory, split_block()[1])
