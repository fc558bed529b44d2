"""`kvconnector stats --watch`."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from kvconnector.backend import store_metrics
from kvconnector.cli import watch
from kvconnector.local.dram import ages
from tests.cli import put
from tests.local import SLOT, files
from tests.support import ROOT, chain

COMMAND = [sys.executable, "-c", "from kvconnector.cli import main; main()", "stats", "--watch", "--interval", "0.1"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", str(8 * SLOT))
    monkeypatch.setenv("KVC_DISK_SIZE", "0")


@pytest.fixture
def watching(cli, monkeypatch):
    """Runs the command, with one of `events` in each of its pauses, and Ctrl-C in the pause after those."""
    monkeypatch.setattr(store_metrics, "_WAIT_SECONDS", 120)
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    monkeypatch.setattr(watch, "time", clock)
    monkeypatch.setattr(ages, "now", clock.monotonic)

    def run(events, *flags):
        def sleep(seconds):
            if not events:
                raise KeyboardInterrupt
            clock.now += int(seconds)
            events.pop(0)()

        clock.sleep = sleep
        outcome = cli("stats", "--watch", *flags)
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    return run


def test_json_has_a_line_for_each_report_with_the_rates_since_the_last(watching):
    put(chain(4))
    lines = watching([lambda: put(chain(6, 1)), lambda: None], "--json", "--interval", 4).splitlines()
    (first,), (second,), (third,) = (json.loads(line)["tiers"] for line in lines)
    assert (first["bytes"], first["growth_bytes_per_second"]) == (4 * SLOT, None)
    assert second == {
        "tier": "dram",
        "bytes": 8 * SLOT,
        "capacity_bytes": 8 * SLOT,
        "evicted_blocks": 2,
        "evicted_bytes": 2 * SLOT,
        "growth_bytes_per_second": SLOT,
        "evicted_bytes_per_second": SLOT / 2,
        "evicted_blocks_per_second": 0.5,
        "evicted_age_seconds": 4,
    }
    assert (third["evicted_blocks_per_second"], third["evicted_age_seconds"]) == (0, None)


def test_a_pipe_gets_plain_tables_one_after_another(watching):
    put(chain(4))
    printed = watching([lambda: put(chain(8, 1))])
    rows = [" ".join(line.split()) for line in printed.splitlines() if line.startswith("dram")]
    assert rows == ["dram 64.0 KiB 128.0 KiB 50%", "dram 128.0 KiB 128.0 KiB 100% 32.0 KiB 32.0 KiB 2 2 s"]
    assert "\x1b" not in printed


def test_it_outlives_a_store_that_is_missing_damaged_deleted_or_replaced(watching, store):
    def fill():
        put(chain(8))
        put(chain(8, 1))

    def delete():
        shutil.rmtree(store["dram"])

    def damage():
        files(store["dram"], "index.db")[0].write_bytes(b"x" * 8192)

    events = [fill, damage, delete, fill, lambda: (delete(), put(chain(2)))]
    reports = list(map(json.loads, watching(events, "--json").splitlines()))
    assert [[row["bytes"] // SLOT for row in report["tiers"]] for report in reports] == [[], [8], [], [], [8], [2]]
    assert "cannot be used" in reports[2]["not_covered_reasons"]["dram"]
    assert reports[3]["not_covered_reasons"] == {"dram": "it has no store"}
    assert reports[5]["tiers"][0]["evicted_blocks_per_second"] is None


def test_a_backend_that_would_have_to_be_listed_is_named_and_not_opened(watching, cli, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "local,valkey")
    assert "This does not cover valkey: it cannot tell how full it is" in watching([])
    monkeypatch.setenv("KVC_BACKEND", "valkey")
    assert cli("stats", "--watch").fails_with("valkey cannot be watched", "without --watch")


@pytest.mark.parametrize("flags", ["--watch --interval 0", "--watch --interval nan", "--interval 5"])
def test_a_bad_interval_is_named(cli, flags):
    outcome = cli("stats", *flags.split())
    assert outcome.status == 2 and "0.1 to 3600 seconds" in outcome.err


def test_a_terminal_is_redrawn_and_left_as_it_was_by_ctrl_c():
    put(chain(4))
    ours, theirs = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(COMMAND, cwd=ROOT, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            while shown.count(b"50%") < 2:
                shown += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
            with suppress(OSError):  # how a terminal tells that its program has ended
                while more := os.read(ours, 4096):
                    shown += more
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours)
    assert shown.count(b"\x1b[2J") >= 2 and b"Traceback" not in shown
    assert re.findall(rb"\x1b\[\?(1049[hl]|25[hl])", shown) == [b"1049h", b"25l", b"1049l", b"25h"]


def test_it_ends_quietly_when_its_reader_does():
    with subprocess.Popen([*COMMAND, "--json"], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["not_covered"] == ["dram"]
            process.stdout.close()
            assert process.stderr.read() == b""
        finally:
            process.kill()
