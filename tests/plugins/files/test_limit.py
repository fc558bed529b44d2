"""The size limit and eviction."""

import errno
import itertools
import os
import re
import subprocess
import time
from contextlib import ExitStack

import pytest

from kvconnector_files import packs
from kvconnector_files.drafts import Draft
from kvconnector_files.ledger import State
from kvconnector_files.scan import Scan
from tests.plugins.files.server import running
from tests.plugins.files.support import MIB, backend_of, counted_bytes, host, hosts, large_engine, settle, taken_bytes
from tests.support import Engine, chain, eventually, without_notices

YEAR = 365 * 86400


def flood(number, path, block_bytes, longest, saved):
    engine = Engine(longest, pieces=1, piece_bytes=block_bytes)
    with engine.connect(files_dir=path, namespace=f"tenant {number % 2}") as connector:
        for turn in itertools.count():
            prefix = chain(1 + turn * 5 % longest, 0, salt=f"{number} {turn}")
            transfer = connector.save(prefix, engine.ids)
            assert transfer.reason in (None, "full")
            saved[number] += transfer.blocks * block_bytes


@pytest.mark.parametrize(
    ("limit", "block_bytes", "longest", "fuse"),
    [(40 * MIB, MIB, 24, False), (8 * MIB, 3000, 16, False), (4 * MIB, 64 << 10, 8, True)],
    ids=["large packs", "small packs", "mounts that cache"],
)
def test_limit_holds_while_hosts_with_other_clocks_write_flat_out(base, monkeypatch, limit, block_bytes, longest, fuse):
    monkeypatch.setenv("KVC_BACKEND", "files")
    monkeypatch.setenv("KVC_FILES_SIZE", str(limit))
    clocks, largest = (0, YEAR, -YEAR, 60), 0
    saved = hosts.RawArray("q", len(clocks))
    with ExitStack() as stack:
        views = [stack.enter_context(running(base, fuse=fuse, cache_seconds=0.05)) for _ in range(2)]
        writers = [
            stack.enter_context(host(flood, number, views[number % 2].path, block_bytes, longest, saved, clock=clock))
            for number, clock in enumerate(clocks)
        ]

        def sample():
            nonlocal largest
            largest = max(largest, views[0].stored_bytes())
            assert largest <= limit + len(writers) * (limit // 1024)
            assert all(writer.is_alive() for writer in writers)
            return sum(saved) > (20 if block_bytes == MIB else 3) * limit and min(saved) and largest > limit // 2

        eventually(sample)


def test_hot_system_prompt_survives_a_flood_from_another_namespace(folder):
    engine, hot, cold = large_engine(4), chain(4, 0), chain(4, 1)
    with engine.connect(files_size="24m") as ours, engine.connect(files_size="24m", namespace="flood") as theirs:
        assert (engine.save(ours, hot).blocks, engine.save(ours, cold).blocks) == (4, 4)
        for name in range(2, 16):
            assert theirs.save(chain(4, name), engine.ids).blocks == 4
            settle(theirs)
            assert engine.load(ours, hot).blocks == 4
            settle(ours)
        assert ours.lookup(cold) == 0
        assert 16 * MIB < taken_bytes(folder) <= 24 * MIB


def test_tail_is_evicted_before_its_head(folder):
    engine = large_engine(64)
    with engine.connect(files_size="72m") as connector:
        assert connector.save(chain(64), engine.ids).blocks == 64
        for name, left in enumerate((48, 32, 16), 1):
            settle(connector)
            assert connector.save(chain(16, name), engine.ids).blocks == 16
            assert len(folder.packs()) == 4
            assert [path.name for path in folder.packs() if path.name in _heads(connector, 64)[left // 16 :]] == []
        assert connector.load(chain(64), engine.ids).blocks == 16


def _heads(connector, blocks):
    scope = connector._model_scopes.scopes().full[0]
    return [key.hex() for key in scope.stored_keys(chain(blocks).keys)[::16]]


def test_head_gets_the_later_time_where_the_clock_moves_in_ticks(mount):
    engine = large_engine(64)
    mount.set(clock_tick=10_000_019)
    with engine.connect(files_dir=mount.data) as writer:
        assert writer.save(chain(64), engine.ids).blocks == 64
        heads = _heads(writer, 64)
    paths = {path.name: path.relative_to(mount.data) for path in mount.packs()}
    with engine.connect() as connector:
        names = ["/".join((*paths[key].parts[1:3], key)) for key in heads]
        backend_of(connector).renew_leases([[name] for name in reversed(names)], 60)
    times = [(mount.path / paths[key]).stat().st_mtime_ns for key in heads]
    assert times == sorted(set(times), reverse=True)


@pytest.mark.parametrize(("size", "kept"), [("40m", 32), ("10m", 8), ("64k", 0)])
def test_prompt_or_pack_larger_than_the_limit_keeps_its_head(folder, size, kept):
    engine = large_engine(48)
    with engine.connect(files_size=size) as connector:
        for _ in range(2):
            saved = connector.save(chain(48), engine.ids)
            assert (saved.blocks, saved.reason) == (kept, "full")
            assert connector.load(chain(48), engine.ids).blocks == kept


def test_ranks_that_overfill_the_store_together_keep_each_others_heads(folder, monkeypatch):
    engines, publish = [large_engine(48, shard=name) for name in "ab"], Draft.publish
    with engines[0].connect(files_size="56m") as first, engines[1].connect(files_size="56m") as second:

        def let_the_second_in(draft, *arguments):
            monkeypatch.setattr(Draft, "publish", publish)
            replaced = publish(draft, *arguments)
            assert second.save(chain(16), engines[1].ids).blocks == 16
            return replaced

        monkeypatch.setattr(Draft, "publish", let_the_second_in)
        assert first.save(chain(48), engines[0].ids).reason == "full"
        assert (first.lookup(chain(48)), second.lookup(chain(48))) == (32, 16)


def test_extending_the_oldest_prompt_evicts_another_and_not_its_own_head(folder):
    engine = large_engine(32)
    with engine.connect(files_size="40m") as connector:
        for name in (0, 1):
            connector.save(chain(16, name), engine.ids)
            settle(connector)
        assert connector.save(chain(32), engine.ids, 16).blocks == 16
        assert (connector.lookup(chain(32)), connector.lookup(chain(16, 1))) == (32, 0)


def test_connecting_to_a_full_store_evicts_nothing(folder, cli):
    engine = large_engine(1)
    with engine.connect(files_size="32m") as connector:
        for name in range(40):
            assert connector.save(chain(1, name), engine.ids).blocks == 1
    before = folder.packs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVC_FILES_SIZE", "32m")
        assert "No problem found" in cli("doctor").out
    engine.connect(files_size="2m").close()
    assert folder.packs() == before


def test_limit_is_shared_and_can_be_lowered(folder, monkeypatch, caplog):
    engine = large_engine(2)
    monkeypatch.delenv("KVC_FILES_SIZE")

    def save(names, **settings):
        with engine.connect(**settings) as connector:
            assert [connector.save(chain(2, name), engine.ids).blocks for name in names] == [2] * len(names)
            return backend_of(connector).health().capacity_bytes

    save([0])
    assert save(range(1, 12), files_size="32m") == 32 * MIB
    assert save([12]) == save([13], files_size="8m", allow_shrink=False) == 32 * MIB
    assert len(folder.packs()) == 14 and not caplog.messages
    assert save([14], files_size="8m") == 8 * MIB
    assert len(folder.packs()) == 3
    (warning,) = caplog.messages
    assert "from 32.0 MiB to 8.0 MiB" in warning


def test_calls_for_a_save_do_not_grow_with_the_store(folder, monkeypatch):
    engine, scanned, packs_in = Engine(1, pieces=1, piece_bytes=3000), [], packs.packs_in
    monkeypatch.setattr(packs, "packs_in", lambda *where: (scanned.append(1) or each for each in packs_in(*where)))
    with ExitStack() as stack:
        ranks = [stack.enter_context(engine.connect(files_size="1m")) for _ in range(4)]
        for name in range(700):
            assert ranks[name % 4].save(chain(1, name), engine.ids).blocks == 1
    assert len(folder.packs()) > 200
    assert 0 < len(scanned) < 10 * 700


def test_count_follows_merges_repairs_removals_and_clearing(folder):
    engine = Engine()
    with engine.connect() as connector:
        for length in range(1, 40):
            assert engine.save(connector, chain(length), length - 1).blocks == 1
        assert counted_bytes(connector) == taken_bytes(folder) > 0
        folder.damage()
        assert engine.load(connector, chain(39)).blocks == 0
        assert counted_bytes(connector) == taken_bytes(folder)
        assert connector.clear()
        assert counted_bytes(connector) == 2 * 4096  # the erasure's notices
    assert without_notices(folder.data.glob("*/kvp*")) == []


@pytest.mark.parametrize("deleted", ["*/kvp*", "*/ledger", "*/ledger/*", "*/oldest-*", "*/drafts", "*", "../shared"])
def test_saves_go_on_within_the_limit_after_files_were_deleted_by_hand(folder, deleted):
    engine = large_engine(1)
    with engine.connect(files_size="8m") as connector:
        for name in range(24):
            settle(connector)
            if name == 12:
                subprocess.run(["rm", "-r", *(path.resolve() for path in folder.data.glob(deleted))], check=True)
            assert connector.save(chain(1, name), engine.ids).blocks == 1
            assert taken_bytes(folder) <= 8 * MIB
        assert len(folder.packs()) == 7


def test_packs_that_are_written_during_a_scan_stay_counted(folder, monkeypatch):
    engine, finish = large_engine(1), Scan._finish
    with engine.connect(files_size="64m") as scanning, engine.connect(files_size="64m") as other:
        monkeypatch.setattr(backend_of(other)._scanner, "start_if_due", lambda *_: None)
        late = []

        def finish_late(scan, oldest):
            late.extend(other.save(chain(1, name), engine.ids).blocks for name in range(100, 103))
            settle(other)
            finish(scan, oldest)

        monkeypatch.setattr(Scan, "_finish", finish_late)
        for name in range(9):
            scanning.save(chain(1, name), engine.ids)
            settle(scanning)
        assert late == [1, 1, 1]
        assert counted_bytes(scanning) == taken_bytes(folder)


@pytest.mark.parametrize("call", ["open", "stat"])
def test_scan_that_meets_stale_handles_does_not_lower_the_count(folder, monkeypatch, call):
    engine, real = large_engine(1), getattr(os, call)

    def stale(path, *arguments, **options):
        if re.fullmatch("[0-9a-f]{2}|[0-9a-f]{64}", str(path)):  # the folder of some packs, or a pack
            raise OSError(errno.ESTALE, "stale")
        return real(path, *arguments, **options)

    with engine.connect(files_size="64m") as connector:
        for name in range(4):
            connector.save(chain(1, name), engine.ids)
        before, backend = counted_bytes(connector), backend_of(connector)
        with monkeypatch.context() as patch:
            patch.setattr(os, call, stale)
            backend._scanner._scan(seen := backend._ledger.last)
        assert backend._ledger.last.scan != seen.scan
        assert counted_bytes(connector) == before


def test_short_lived_processes_with_a_short_timeout_take_over_from_a_dead_scanner(folder):
    def saves(name, **settings):
        with (engine := large_engine(1)).connect(files_size="4m", **settings) as connector:
            return connector.save(chain(1, name), engine.ids).blocks

    assert all(map(saves, range(4)))
    (ledger,) = folder.data.glob("*/ledger/*")
    state = State(*map(int, ledger.name.split("-")))
    ledger.rename(ledger.with_name(state._replace(cursor=MIB, heartbeat=1).name))  # and its list is used up
    eventually(lambda: saves(4, timeout=1), 30)


def test_files_of_others_are_neither_counted_nor_deleted_and_no_link_is_followed(folder, base):
    engine = large_engine(1)
    with engine.connect(files_size="8m") as connector:
        for name in range(12):
            connector.save(chain(1, name), engine.ids)
            settle(connector)
        # An admin moves a folder away, with packs that are listed for eviction, and leaves a link.
        bucket = min(folder.packs(), key=lambda path: path.stat().st_mtime_ns).parent
        bucket.rename(base / "elsewhere")
        bucket.symlink_to(base / "elsewhere")
        pack, store = next(path for path in folder.packs() if path.parent != bucket), bucket.parents[2]
        others = [
            place / "notes" for place in (folder.data, store, store / "drafts", store / "ledger", *pack.parents[:3])
        ]
        for path in others:
            path.write_bytes(bytes(2 * MIB))
            os.utime(path, (0, 0))
        (link := pack.with_name(pack.name[:2] + "0" * 62)).symlink_to(others[0])
        others += [link, *(base / "elsewhere").iterdir()]
        for name in range(12, 30):
            assert connector.save(chain(1, name), engine.ids).reason is None
            settle(connector)  # a scan beside saves may leave the count too high until the next
        assert connector.clear()
        assert counted_bytes(connector) == 2 * 4096  # the erasure's notices
    assert [path for path in others if not path.exists()] == []


def test_packs_with_times_far_in_the_future_can_still_be_evicted(folder):
    engine = large_engine(4)
    with engine.connect(files_size="6m") as connector:
        connector.save(chain(4), engine.ids)
        settle(connector)
        os.utime(folder.packs()[0], (time.time() + YEAR,) * 2)
        assert connector.save(chain(4, 1), engine.ids).blocks == 4


@pytest.fixture
def small_volume(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "small", folder.data], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder.data], check=True)


def test_volume_that_fills_before_the_limit_evicts_and_warns_once(small_volume, caplog, cli):
    engine = large_engine(2)
    with engine.connect() as connector:
        for name in range(16):
            if name == 8:  # someone else takes the last byte, so that not even a list of packs can be written
                settle(connector)
                next(small_volume.data.glob("*/oldest-*")).unlink()
                with pytest.raises(OSError, match="No space"):
                    (small_volume.data / "other").write_bytes(bytes(12 * MIB))
            assert engine.save(connector, chain(2, name)).blocks == 2
        assert engine.load(connector, chain(2, 15)).blocks == 2
    (warning,) = caplog.messages
    assert "is full below KVC_FILES_SIZE" in warning
    assert "lower KVC_FILES_SIZE" in cli("doctor").out


def test_default_limit_is_half_of_the_room_that_others_leave(small_volume, monkeypatch, caplog):
    monkeypatch.delenv("KVC_FILES_SIZE")
    (small_volume.data / "other").write_bytes(bytes(4 * MIB))
    for first in (0, 8):
        with (engine := large_engine(1)).connect() as connector:
            for name in range(first, first + 8):
                assert connector.save(chain(1, name), engine.ids).blocks == 1
                settle(connector)
            assert backend_of(connector).health().capacity_bytes == pytest.approx(4 * MIB, rel=0.01)
    assert caplog.messages == []


def test_quota_that_evicting_does_not_help_spares_the_stored_blocks(mount):
    engine = Engine()
    with engine.connect() as connector:
        for name in range(12):
            engine.save(connector, chain(2, name))
        settle(connector)
        mount.fail(errno.EDQUOT, "write")
        assert {engine.save(connector, chain(2, name)).reason for name in range(20, 24)} == {"full"}
        assert engine.load(connector, chain(2, 11)).blocks == 2
        mount.heal()
        assert engine.save(connector, chain(2, 20)).blocks == 2
        assert mount.drafts() == []
