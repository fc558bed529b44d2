"""A process that asks for less than the store has."""

import shutil

import pytest

from tests.local import query
from tests.support import Engine, chain


@pytest.fixture(params=["dram", "disk"])
def start(request, store, caplog):
    """Gives a function that connects with one tier, and returns its capacity in MiB, its hits and the warnings."""
    tier, engine = request.param, Engine(blocks=256)

    def start(size, **settings):
        caplog.clear()
        with engine.connect(**{"dram_size": 0, "disk_size": 0, f"{tier}_size": size}, **settings) as connector:
            hits = engine.load(connector, chain(256)).blocks
            engine.save(connector, chain(256))
        ((capacity,),) = query(store[tier], "SELECT value FROM counters WHERE name = 'capacity'")
        return capacity >> 20, hits, caplog.messages

    start.folder = store[tier] / tier
    return start


def test_shrinking_is_logged_and_growing_is_not(start):
    assert start("8m") == (8, 0, []) and start("16m") == (16, 256, [])
    capacity, _, (warning,) = start("2m")
    assert capacity == 2 and "from 16.0 MiB to 2.0 MiB for every process" in warning and "KVC_ALLOW_SHRINK" in warning


def test_one_process_can_forbid_it_for_all_until_another_allows_it(start):
    start("16m", allow_shrink="off")
    for settings in ({}, {"allow_shrink": "off"}):
        capacity, hits, (warning,) = start("2m", **settings)
        assert (capacity, hits) == (16, 256) and "is ignored" in warning
    assert start("32m") == (32, 256, [])
    assert start("24m", allow_shrink="on") == (24, 256, [])
    assert start("16m")[0] == 16


def test_the_rule_outlasts_a_store_that_is_replaced(start):
    start("16m", allow_shrink="off")
    shutil.rmtree(next(start.folder.glob("v2-*")))
    assert start("2m")[0] == 16
