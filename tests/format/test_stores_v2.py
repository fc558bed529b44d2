"""Stores that were written in format 2 still open, hit and take new blocks. If not, fix the code, never the stores."""

import shutil
import zipfile

import pytest

from tests.cli.conftest import cli
from tests.format.cases import BLOCKS, FORMS, STORES_V2, V2, Case, cases, in_folder, key_value_store, tokens
from tests.format.test_stores import hits

__all__ = ["cli"]

NAMES = [case.name for case in cases()]


def values_in(name):
    with zipfile.ZipFile(V2 / name) as archive:
        return {key: archive.read(key) for key in archive.namelist()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", STORES_V2)
def test_store_serves_every_block_takes_new_ones_and_knows_its_salts(cli, tmp_path, monkeypatch, name, form):
    shutil.unpack_archive(V2 / "stores.zip", tmp_path / "old")
    for setting, value in in_folder(tmp_path / "old", name, form).items():
        monkeypatch.setenv(f"KVC_{setting.upper()}", str(value))
    assert hits() == NAMES
    with (new := Case("new", tokens(first=0))).connect() as connector:
        assert new.save(connector) == BLOCKS and new.loads(connector)
    assert cli("clear", "--salt", "tenant \N{SNOWMAN}", "--yes", "--json").json["removed_blocks"] == {name: BLOCKS}
    assert hits() == [each for each in NAMES if each != "salt"]


def test_encrypted_and_dated_key_value_objects_serve_every_block_until_they_expire():
    with key_value_store(values_in("objects.zip")):
        assert hits(**FORMS["sealed"]) == NAMES
        assert hits(**FORMS["sealed"] | {"max_age": "0.001s"}) == []
