"""Whatever a key-value store holds under our names, a load gives the right bytes up to the first changed object."""

import pytest

from kvconnector.dispatch import guarded_backend
from kvconnector.keyvalue.objects import TRAILER_BYTES
from tests.fuzz import given, mutate, rounds
from tests.keyvalue.test_backend import FirstWriteWins, Overwriting
from tests.support import Engine, chain
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


@pytest.mark.parametrize("kind", [FirstWriteWins, Overwriting])
def test_a_changed_object_ends_the_run_and_the_next_save_mends_it(monkeypatch, kind):
    backend = type("Chosen", (kind,), {"values": {}, "calls": []})
    monkeypatch.setattr(guarded_backend, "backend_class", lambda name: backend)
    engine, values = Engine(blocks=4, pieces=2, piece_bytes=50), backend.values
    with engine.connect(timeout=100) as connector:
        values.clear()
        engine.save(connector, chain(4))
        names = list(values)
        for chooser in rounds(150):
            right = values[names[place := chooser.randrange(4)]]
            changed = values[chooser.choice(names)] if chooser.random() < 0.3 else right
            if changed is right or chooser.random() < 0.5:  # or else it is sound, but under another block's name
                changed = mutate(chooser, changed, hot=range(len(right) - TRAILER_BYTES, len(right)))
            values[names[place]] = changed
            with given(place, changed):
                loaded = engine.load(connector, chain(4))
                expected = (4, None) if changed == right else (place, "corrupt")
                assert (loaded.blocks, loaded.reason) == expected, "wrong result of the load"
                assert engine.save(connector, chain(4)).blocks == 4
                assert values[names[place]] == right, "not mended by the next save"
