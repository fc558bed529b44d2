"""Stores that were written in format 1 still open, hit and take new blocks. If not, fix the code, never the stores."""

import itertools
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from kvconnector.backend.own_blocks import CATALOG_BYTES
from kvconnector.keyvalue.objects import TRAILER_BYTES
from tests.format.cases import BLOCKS, STORES, Case, cases, key_value_store, tokens
from tests.format.golden import V1

OBJECTS = {name: bytes.fromhex(value) for name, value in json.loads((V1 / "objects.json").read_text()).items()}
CLAIMS = 3  # the cases whose sampled digest is adopted


@pytest.fixture(params=STORES)
def old(request, store, monkeypatch, tmp_path):
    """Gives the settings that open a copy of one store, at the capacity that it has recorded."""
    monkeypatch.setenv("AS_DRIVER", "embedded")
    shutil.unpack_archive(V1 / "stores.zip", tmp_path / "old")
    folder = tmp_path / "old" / request.param
    return {"dram_dir": folder, "disk_dir": folder, **STORES[request.param]}


def faults(connector):
    """Count all but timeouts, which background work can meet on a busy machine."""
    samples = (sample for family in connector.metrics.collect() for sample in family.samples)
    counted = (sample for sample in samples if sample.name == "kvconnector_backend_faults_total")
    return sum(sample.value for sample in counted if sample.labels["kind"] != "timeout")


def served(case, connector):
    connector = connector.with_cache(case.paged[0], case.model)
    return connector.lookup(case.prefix) == len(case.prefix.keys) and case.loads(connector)


def hits(**settings):
    """Return the names of the cases that are found and loaded whole, none with a fault."""
    names = []
    for _, alike in itertools.groupby(cases(), lambda case: case.settings):
        alike = list(alike)
        with alike[0].connect(**settings) as connector:
            names += [case.name for case in alike if served(case, connector)]
            assert faults(connector) == 0
    return names


def outside_the_catalog(values):
    return {name: value for name, value in values.items() if len(value) != CATALOG_BYTES + TRAILER_BYTES}


def schema(folder):
    (index,) = folder.glob("*/v2-*/index.db")
    with closing(sqlite3.connect(index)) as connection:
        columns = "SELECT m.name, c.* FROM sqlite_master AS m, pragma_table_info(m.name) AS c"
        return [
            sorted(connection.execute(query))
            for query in (columns, "SELECT name FROM counters", "SELECT name FROM sqlite_master")
        ]


def test_store_serves_every_block_then_takes_new_ones_and_evicts_the_old(old, later):
    before = [path.name.replace("v1-", "v2-") for path in old["dram_dir"].glob("*/v1-*")]
    assert hits(**old) == [case.name for case in cases()]
    new = [Case(f"new {number}", tokens(first=number)) for number in range(60)]
    with new[0].connect(**old) as connector:
        assert new[0].save(connector) == BLOCKS and new[0].loads(connector)
        assert faults(connector) == 0
    # LRU, once it has seen the old blocks, is sure to evict them. The default policy may prefer them to newcomers.
    with new[0].connect(**old, eviction="lru") as connector:
        plain = [case for case in cases() if not case.settings]
        assert all(served(case, connector) for case in plain)
        for case in new:
            later(600)  # the old blocks have no recorded salt, and so have a share of their own until that is idle
            assert case.save(connector.with_cache(case.paged[0])) == BLOCKS
        assert served(new[-1], connector) and not any(served(case, connector) for case in plain)
        assert faults(connector) == 0
    assert [path.name for path in old["dram_dir"].glob("*/v*-*")] == before


def test_converted_store_has_the_tables_columns_and_counters_of_a_new_one(old, tmp_path):
    new = tmp_path / "new"
    Case("new").connect(**old | {"dram_dir": new, "disk_dir": new}).close()
    Case("old").connect(**old).close()
    assert schema(new) == schema(old["dram_dir"])


def test_clearing_finds_a_namespace_by_the_descriptions_in_the_store(old):
    with Case("any").connect(**old) as connector:
        assert connector.clear()
    assert hits(**old) == ["namespace"]


def test_key_value_objects_serve_every_block_and_new_ones_join_them():
    with key_value_store(values := dict(OBJECTS)):
        new = Case("new", tokens(first=0))
        with new.connect() as connector:
            assert new.save(connector) == BLOCKS and new.loads(connector)
        assert hits() == [case.name for case in cases()]
    assert len(outside_the_catalog(values)) == len(OBJECTS) + BLOCKS + CLAIMS


def test_key_value_objects_are_still_written_byte_for_byte_the_same(monkeypatch):
    monkeypatch.setenv("KVC_FINGERPRINT", "sampled")
    with key_value_store(values := {}):
        for case in cases():
            with case.connect() as connector:
                case.save(connector)
    assert outside_the_catalog(values) == OBJECTS
