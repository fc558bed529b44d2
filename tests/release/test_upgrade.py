"""Today's code meets a store of format 1 that an engine of the release is still using."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from textwrap import dedent

import pytest

from tests.local import check_arena, files, query
from tests.local.test_full import on_small_file_system
from tests.support import ROOT, Engine, chain, run, spawn

BLOCKS = 150
OLD_ENGINE = f"""
    engine = Engine({BLOCKS}, pieces=1)
    with engine.connect() as connector:
        engine.save(connector, chain({BLOCKS}))
        connector.prefetch(chain({BLOCKS}))
        connector._link._tiers[0]._backend._writeback.drain(60)
        print(kvc.__file__)
        for line in sys.stdin:
            print(engine.save(connector, chain(4, int(line))).blocks, engine.load(connector, chain({BLOCKS})).blocks)
"""


@contextmanager
def old_engine(release):
    """Give a function that has the engine save a new chain and load its first, and returns both counts."""
    program = (
        f"import sys; sys.path.insert(0, {str(release.site)!r})\nfrom tests.support import *\n{dedent(OLD_ENGINE)}"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", program], cwd=ROOT, **pipes) as process:
        try:
            assert process.stdout.readline().startswith(str(release.site))

            def serve(name):
                print(name, file=process.stdin, flush=True)
                return tuple(map(int, process.stdout.readline().split()))

            yield serve
        finally:
            process.kill()


def command(*arguments):
    program = [sys.executable, "-c", "from kvconnector.cli import main; main()", *arguments, "--json"]
    return json.loads(subprocess.run(program, stdout=subprocess.PIPE, check=True).stdout)


def test_commands_that_only_read_leave_the_store_to_the_old_engine(release):
    with old_engine(release) as serve:
        assert [tier["blocks"] for tier in command("stats")["tiers"]] == [BLOCKS] * 2
        assert [(tier["blocks"], tier["bad_blocks"]) for tier in command("verify")["tiers"]] == [(BLOCKS, 0)] * 2
        assert serve(1) == (4, BLOCKS)
        assert command("clear", "--yes")["removed_blocks"]["dram"] == BLOCKS + 4
        assert serve(2) == (0, 0)


@pytest.mark.parametrize(("tier", "settings"), [("dram", {}), ("disk", {"dram_size": 0})])
def test_a_new_engine_takes_every_block_over_and_the_old_one_harms_none(release, store, tier, settings):
    engine = Engine(2 * BLOCKS, pieces=1)
    with old_engine(release) as serve:
        engine.connect().close()
        assert serve(1) == serve(2) == (0, 0)
    with engine.connect(**settings) as connector:
        assert engine.load(connector, chain(BLOCKS), 70).by_tier == {tier: BLOCKS - 70}
        assert engine.save(connector, chain(2 * BLOCKS)).reason is None
        assert engine.load(connector, chain(2 * BLOCKS)).by_tier == {tier: 2 * BLOCKS}
    assert query(store[tier], "SELECT count(*), total(leases) FROM blocks") == [(2 * BLOCKS, 0)]
    check_arena(store["dram"])


@pytest.mark.parametrize("statement", ["DROP TABLE pins", "DELETE FROM old_blocks", "DROP TABLE old_blocks"])
def test_a_conversion_that_is_killed_is_done_by_the_next_process(release, store, statement):
    with old_engine(release):
        pass
    killed = """
        from kvconnector.local.index.database import Transaction
        run = Transaction.run
        def dying(txn, sql, **parameters):
            return os.kill(os.getpid(), 9) if sql.startswith(sys.argv[1]) else run(txn, sql, **parameters)
        Transaction.run = dying
        Engine().connect(disk_size=0)
    """
    with spawn(killed, statement) as process:
        assert process.wait(120) == -9
    assert files(store["dram"], "index.db")[0].parent.name.startswith("v2-")
    with (engine := Engine(BLOCKS, pieces=1)).connect() as connector:
        assert engine.load(connector, chain(BLOCKS)).by_tier == {"dram": BLOCKS}


def filling(release, prompts, **settings):
    """Return a program in which the release saves `prompts` of 1,000 small blocks, and prints how many it finds."""
    return f"""
import sys; sys.path.insert(0, {str(release.site)!r})
from tests.support import *
assert kvc.__file__.startswith({str(release.site)!r})
with Engine(1000, pieces=1).connect(eviction="lru", **{settings!r}) as connector:
    for name in range({prompts}):
        connector.save(chain(1000, name), range(1000))
    print(sum(connector.lookup(chain(1000, name)) for name in range({prompts})))
"""


def output_of(program):
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def test_a_full_disk_tier_keeps_every_block(release):
    found = int(output_of(filling(release, 24, dram_size=0, disk_size="80m")))
    assert 10_000 < found < 24_000
    for _ in range(2):
        with Engine(1000, pieces=1).connect(dram_size=0) as connector:
            assert sum(connector.lookup(chain(1000, name)) for name in range(24)) == found


def test_processes_that_start_together_each_find_every_block(release):
    assert int(output_of(filling(release, 20, dram_size="100m", disk_size=0))) == 20_000
    code = """
        from kvconnector.local.index import upgrade
        upgrade._BATCH_BLOCKS = (500, 500)
        with Engine(1000, pieces=1).connect(disk_size=0) as connector:
            print(sum(connector.lookup(chain(1000, name)) for name in range(20)))
    """
    with ThreadPoolExecutor(3) as pool:
        assert [int(printed) for printed in pool.map(run, [code] * 3)] == [20_000] * 3


def test_a_store_on_a_full_tmpfs_is_converted_once_there_is_a_little_room(release, tmp_path):
    old = filling(release, 12, dram_size="1g", disk_size=0, dram_dir=str(tmp_path / "small"))
    code = f"""
        print(int(subprocess.check_output([sys.executable, "-c", {old!r}])))
        fill()
        for room in (1 << 20, 5 << 20):
            os.truncate(small / "ballast", (small / "ballast").stat().st_size - room)
            with Engine(1000, pieces=1).connect(dram_dir=small, disk_size=0) as connector:
                print(sum(connector.lookup(chain(1000, name)) for name in range(12)))
    """
    logged, printed = on_small_file_system(tmp_path, "96m", code)
    assert printed == ["12000", "0", "12000"]
    assert any("free some, and it goes on" in line for line in logged)
