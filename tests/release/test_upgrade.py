"""Today's code meets a store of format 1 that an engine of the release is still using."""

import json
import subprocess
import sys
from contextlib import contextmanager
from textwrap import dedent

import pytest

from tests.local import check_arena, files, query
from tests.support import ROOT, Engine, chain, spawn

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


def test_a_conversion_that_is_killed_is_done_by_the_next_process(release, store):
    with old_engine(release):
        pass
    killed = """
        from kvconnector.local.index.database import Transaction
        run = Transaction.run
        def dying(txn, sql, **parameters):
            return os.kill(os.getpid(), 9) if sql == "DROP TABLE blocks" else run(txn, sql, **parameters)
        Transaction.run = dying
        Engine().connect()
    """
    with spawn(killed) as process:
        assert process.wait(120) == -9
    assert files(store["dram"], "index.db")[0].parent.name.startswith("v2-")
    with (engine := Engine(BLOCKS, pieces=1)).connect() as connector:
        assert engine.load(connector, chain(BLOCKS)).by_tier == {"dram": BLOCKS}
