"""What an operator finds in the log at start-up."""

import logging
import re
import subprocess

import pytest

from kvconnector.base import mounts
from tests.support import Engine, chain, spawn


def lines(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelname == level]


@pytest.mark.parametrize("backend", ["local", "attentionstore"])
def test_a_sound_start_logs_one_line_with_all_that_is_in_use(caplog, store, monkeypatch, backend):
    monkeypatch.setenv("AS_DRIVER", "embedded")
    with (
        caplog.at_level(logging.INFO),
        Engine().connect(backend=backend, dram_size="1g", namespace="a\nb") as connector,
    ):
        identity = connector._model_scopes.scopes().full[0].digest[:6].hex()
    (line,) = caplog.messages
    assert f"dram 1.0 GiB in '{store['dram']}/dram', disk " in line and f" in '{store['disk']}/disk'" in line
    assert line.startswith(f"storing KV in {backend}") and line.endswith(f"namespace 'a\\nb'; identity {identity}")


RANK = """
    import logging
    from kvconnector.engine import log_through
    logging.basicConfig(format="ROOT %(message)s")
    engine_log, handler = logging.getLogger("engine"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("ENGINE %(levelname)s %(message)s"))
    engine_log.addHandler(handler)
    engine_log.propagate = False
    log_through(engine_log)
    engine_log.setLevel("INFO")
    for _ in range(2):
        Engine(shard=sys.argv[1]).connect(dram_dir=sys.argv[2], dram_size="1g", disk_size=0).close()
    print(flush=True)
    sys.stdin.read()
"""


def test_an_engines_ranks_log_each_start_up_line_once_in_its_format(tmp_path, store, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZ", "1g")
    for _ in range(2):  # the restarted engine logs them again
        with (log := tmp_path / "log").open("a") as file:
            ranks = [spawn(RANK, rank, store["dram"], stderr=file) for rank in range(3)]
        for rank in ranks:
            rank.stdout.readline()
        for rank in ranks:
            rank.communicate()
    starts = [" ".join(line.split()[:4]) for line in log.read_text().splitlines()]
    assert starts == ["ENGINE WARNING kvconnector: KVC_DRAM_SIZ", "ENGINE INFO kvconnector: storing"] * 2


def test_engines_with_separate_logs_each_get_the_line(store):
    engines = [spawn(RANK, 0, store["dram"], stderr=subprocess.PIPE) for _ in range(2)]
    for engine in engines:
        engine.stdout.readline()
    assert [engine.communicate()[1].count("storing KV") for engine in engines] == [1, 1]


def test_a_home_on_nfs_gets_no_disk_tier_unless_it_is_chosen_or_in_use(caplog, monkeypatch, tmp_path):
    def start(**settings):
        caplog.clear()
        with (engine := Engine()).connect(dram_size="8m", **settings) as connector:
            engine.save(connector, chain(1))
        (warning,) = lines(caplog, "WARNING")
        return warning

    monkeypatch.delenv("KVC_DISK_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(mounts, "kind_of", lambda folder: "nfs4" if folder.is_relative_to(tmp_path) else "tmpfs")
    assert re.match("there is no disk tier, because .* is on nfs4.*KVC_DISK_DIR", start())
    assert not (tmp_path / "kvconnector").exists()
    assert "on nfs4, where its index is not safe" in start(disk_dir=tmp_path / "kvconnector") == start()
