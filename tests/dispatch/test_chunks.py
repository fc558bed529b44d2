"""A cache group with chunked local attention needs only the chunk that a hit ends in."""

import pytest
import torch

import kvconnector as kvc
from tests.support import MODEL, chain


def chunked_cache(chunk):
    memory = torch.arange(8 * 64, dtype=torch.int32).view(8, 64).clone()
    return memory, kvc.PagedCache.from_tensors([memory], 16, window=chunk, chunked=True)


@pytest.mark.parametrize(
    ("chunk", "cut", "needed"),
    [(48, 2, [0, 1]), (48, 3, []), (48, 5, [3, 4]), (40, 4, [2, 3]), (40, 5, []), (1 << 40, 3, [0, 1, 2])],
)
def test_a_chunked_group_loads_only_the_chunk_that_the_cut_lies_in(chunk, cut, needed):
    memory, cache = chunked_cache(chunk)
    computed = memory.clone()
    with kvc.connect(MODEL, cache) as connector:
        connector.save(chain(8), range(8))
        memory.zero_()
        assert connector.load(chain(cut), [at if at in needed else None for at in range(cut)]).blocks == cut
    assert [at for at in range(8) if torch.equal(memory[at], computed[at])] == needed


def test_a_gap_in_a_chunk_ends_hits_until_the_next_chunk():
    with kvc.connect(MODEL, chunked_cache(64)[1]) as connector:
        connector.save(chain(7), [0, 1, None, 3, 4, None, 6])
        assert [connector.lookup(chain(7), limit=limit) for limit in range(1, 8)] == [1, 2, 2, 4, 5, 5, 5]
        assert connector.lookup(chain(7).tail(3)) == 2


def test_a_chunked_layout_has_its_own_keys_and_needs_a_window():
    memory, cache = chunked_cache(64)
    sliding = kvc.PagedCache.from_tensors([memory], 16, window=64).layout
    assert kvc.Layout.from_json(cache.layout.to_json()) == cache.layout != sliding
    assert "chunked" not in sliding.to_json()
    with pytest.raises(ValueError, match="chunk's size as window"):
        chunked_cache(None)
