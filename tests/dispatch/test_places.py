"""Sets of places agree with Python's sets, and a request takes them in every form."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvconnector.backend import Status, places
from kvconnector.local.backend import LocalBackend
from tests.support import Engine, chain


@given(st.lists(st.integers(0, 99)) | st.builds(range, st.integers(0, 99), st.integers(0, 99), st.integers(1, 2)))
def test_places_keep_their_order_and_make_the_same_set(chosen):
    selection = places.select(chosen, 100)
    assert list(selection) == list(chosen)
    assert list(places.listed(found := places.of(selection))) == sorted(set(chosen))
    assert places.of_mask(places.as_mask(found, 100)) == found == sum(1 << place for place in set(chosen))


@pytest.mark.parametrize("wrong", [[-1], [4], [0, 4], range(2, 5), range(-1, 2), [0.0], [True], [1 << 70, 0], [[0]]])
def test_anything_but_a_place_is_refused(wrong):
    assert places.select(wrong, 4) is None


@pytest.mark.parametrize("form", [lambda numbers: numbers, list, tuple, lambda numbers: np.array(numbers, np.uint64)])
@pytest.mark.parametrize("order", [range(2, 6), range(5, 1, -1)])
def test_a_request_takes_ranges_and_arrays(monkeypatch, form, order):
    engine, seen = Engine(), []
    size = engine.cache.layout.block_bytes
    memory = np.zeros((4, size), np.uint8)
    addresses = form(range(memory.ctypes.data, memory.ctypes.data + 4 * size, size))

    def load(store, request):
        seen.append(request.scatter(form(order), addresses, form(seen[0])))
        request.report(form(range(2, 5)), Status.OK)
        request.report(form(range(5, 6)), Status.OK)  # raises, as it was not verified

    with engine.connect() as connector:
        monkeypatch.setattr(
            LocalBackend, "save", lambda _, request: seen.append(request.gather(form(order), addresses))
        )
        monkeypatch.setattr(LocalBackend, "load", load)
        engine.save(connector, chain(6), start=2)
        memory[order.index(5), 0] ^= 1
        assert engine.load(connector, chain(6), start=2).blocks == 3
    assert list(map(type, seen[0])) == [int] * 4 and seen[1] == [place != 5 for place in order]
