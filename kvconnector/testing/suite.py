"""Defines the tests that every backend must pass."""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar

import pytest

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.testing import faults, inventories, machine, peer
from kvconnector.testing.client import BLOCK, MODEL, PATIENCE, SCRIBBLE, Client, Engine, prompt

Connect = Callable[..., Client]
_SHORT_TIMEOUT = 1.0
_NEEDING_A_HOOK = {
    "test_damage_in_the_store_is_never_loaded_and_saves_repair_it": "damage",
    "test_inventory_finds_damage_in_the_store_or_refuses": "damage",
    "test_outage_costs_only_misses_and_hits_resume_after_it": "outage",
}


class BackendConformance:
    """Subclass this as `Test...` and set `backend` to an entry point's name.

    Start the store and set its variables in an autouse fixture. It must hold 128 MiB without evicting. Each test
    works in a random namespace. More tests are collected where the subclass defines these fixtures:

    - `damage` gives a function that changes bytes in every block that is stored.
    - `outage` gives a function that returns a context manager, within which the store is stopped or paused.
    """

    backend: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for test, hook in _NEEDING_A_HOOK.items():
            if not hasattr(cls, hook):
                setattr(cls, test, None)
            elif getattr(cls, test) is None:
                setattr(cls, test, getattr(BackendConformance, test))

    @pytest.fixture
    def _settings(self) -> dict[str, str]:
        backend = getattr(self, "backend", None)
        if not isinstance(backend, str) or "," in backend:
            pytest.fail(f"set {type(self).__name__}.backend to the name of one backend's entry point", pytrace=False)
        return {"backend": backend, "namespace": f"conformance-{secrets.token_hex(8)}"}

    @pytest.fixture
    def _connect(self, _settings: dict[str, str]) -> Iterator[Connect]:
        with ExitStack() as stack:

            def connect(engine: Engine | None = None, **settings: Any) -> Client:
                client = Client(engine or Engine(), **{**_settings, **settings})
                stack.callback(client.connector.close)
                return client

            yield connect

    def test_saved_blocks_come_back_and_others_miss(self, _connect: Connect) -> None:
        client = _connect()
        assert (client.lookup(prompt(8)), client.load(prompt(8)).reason) == (0, "miss")
        for _ in range(2):
            saved = client.save(prompt(5))
            assert (saved.blocks, saved.reason) == (5, None)
        for asked, found, reason in [(3, 3, None), (5, 5, None), (8, 5, "miss")]:
            loaded = client.load(prompt(asked))
            assert (client.lookup(prompt(asked)), loaded.blocks, loaded.reason) == (found, found, reason)
        assert client.lookup(prompt(5, 1)) == 0

    def test_start_skips_blocks_and_a_gap_ends_the_run(self, _connect: Connect) -> None:
        client = _connect()
        assert (client.save(prompt(2)).blocks, client.save(prompt(7), start=4).blocks) == (2, 3)
        for start, found in [(0, 2), (1, 1), (2, 0), (4, 3), (6, 1)]:
            assert (client.lookup(prompt(8), start), client.load(prompt(8), start).blocks) == (found, found)
        assert client.save(prompt(8), start=1).blocks == 7
        assert client.load(prompt(8)).blocks == 8

    def test_chain_of_hashes_can_be_entered_in_the_middle(self, _connect: Connect) -> None:
        client, hashes = _connect(), [f"hash {place}" for place in range(9)]

        def part(first: int, end: int) -> kvc.Prefix:
            parent = hashes[first - 1] if first else None
            return kvc.Prefix.from_hashes(hashes[first:end], BLOCK, first_block=first, parent=parent)

        assert (client.save(part(0, 4)).blocks, client.save(part(4, 8)).blocks) == (4, 4)
        for first in (0, 3, 5):
            assert (client.lookup(part(first, 9)), client.load(part(first, 9)).blocks) == (8 - first, 8 - first)

    def test_window_group_is_served_past_its_holes(self, _connect: Connect) -> None:
        client = _connect(Engine(window=2 * BLOCK))
        assert client.save(prompt(10), holes=[0, 1, 4, 6, 7]).blocks == 10
        for limit, cut in [(10, 10), (9, 4), (6, 4), (4, 4), (3, 0)]:
            assert (client.lookup(prompt(12), limit=limit), client.load(prompt(limit)).blocks) == (cut, cut)
        assert client.save(prompt(10)).blocks == 10
        assert client.load(prompt(8)).blocks == 8

    @pytest.mark.parametrize(("blocks", "piece_bytes"), [(3, 1), (300, 70_001), (2, 5 << 20)])
    def test_blocks_of_any_size_and_number_come_back(self, _connect: Connect, blocks: int, piece_bytes: int) -> None:
        client = _connect(Engine(blocks, piece_bytes))
        assert client.save(prompt(blocks)).blocks == blocks
        assert (client.lookup(prompt(blocks)), client.load(prompt(blocks)).blocks) == (blocks, blocks)

    def test_salts_adapters_images_and_models_keep_their_own_blocks(self, _connect: Connect) -> None:
        client = _connect()
        prefixes = [prompt(3)]
        for name in "ab":
            image = kvc.Media(offset=2, length=4, digest=name)
            prefixes += [prompt(3, salt=name), prompt(3, adapter=name), prompt(3, media=[image])]
        cases = [(model, prefix) for model in (MODEL, kvc.ModelIdentity("other")) for prefix in prefixes]
        for model, prefix in cases:
            client.switch_model(model)
            assert (client.lookup(prefix), client.save(prefix).blocks) == (0, 3)
        for model, prefix in cases:
            client.switch_model(model)
            assert client.load(prefix).blocks == 3

    def test_layouts_and_namespaces_keep_their_own_blocks(self, _connect: Connect, _settings: dict[str, str]) -> None:
        elsewhere = _settings["namespace"] + "/*"
        clients = [_connect(), _connect(Engine(dtype="int8")), _connect(namespace=elsewhere)]
        for client in clients:
            assert (client.lookup(prompt(3)), client.save(prompt(3)).blocks) == (0, 3)
        assert [client.load(prompt(3)).blocks for client in clients] == [3, 3, 3]

    def test_connector_without_memory_finds_what_every_shard_has(
        self, _connect: Connect, _settings: dict[str, str]
    ) -> None:
        shards = [_connect(Engine(shard=name)) for name in "ab"]
        layouts = [shard.engine.cache.layout for shard in shards]
        with kvc.connect(MODEL, layouts, timeout=PATIENCE, **_settings) as scheduler:
            shards[0].save(prompt(5))
            assert scheduler.lookup(prompt(5)) == 0
            shards[1].save(prompt(3))
            assert scheduler.lookup(prompt(5)) == 3

    def test_second_process_shares_the_store_and_exits_cleanly(
        self, _connect: Connect, _settings: dict[str, str]
    ) -> None:
        client = _connect()
        client.save(peer.TO_PEER)
        with peer.running(_settings) as (loaded, saved):
            assert (loaded, saved) == (len(peer.TO_PEER.keys), len(peer.FROM_PEER.keys))
            assert client.load(peer.FROM_PEER).blocks == saved

    def test_concurrent_calls_do_not_mix_their_blocks(self, _connect: Connect) -> None:
        client = _connect(Engine(blocks=32, piece_bytes=32768))

        def work(worker: int) -> None:
            table = client.engine.table[4 * worker : 4 * worker + 4]
            for turn in range(6):
                prefix = prompt(4, 2 * turn + worker % 2)  # so that several workers save the same blocks at once
                client.compute(prefix, table)
                assert client.connector.save(prefix, table).blocks == 4
                client.engine.memory[:, table] = SCRIBBLE
                assert client.connector.load(prefix, table).blocks == 4
                client.check(prefix, range(4), table)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))

    def test_prefetch_changes_no_answer(self, _connect: Connect) -> None:
        client = _connect()
        client.save(prompt(4))
        client.connector.prefetch(prompt(6)).withdraw()
        hint = client.connector.prefetch(prompt(6))
        assert (client.lookup(prompt(6)), client.load(prompt(6)).blocks) == (4, 4)
        hint.withdraw()

    def test_removal_is_as_declared(self, _connect: Connect) -> None:
        client = _connect()
        client.save(prompt(6))
        client.remove(prompt(6), [2, 3])
        head = 2 if client.backend.can_remove else 6
        assert (client.lookup(prompt(6)), client.load(prompt(6)).blocks) == (head, head), "see can_remove"
        assert client.load(prompt(6), start=4).blocks == 2
        assert (client.save(prompt(6)).blocks, client.load(prompt(6)).blocks) == (6, 6)

    def test_clearing_is_as_answered_and_spares_other_namespaces(
        self, _connect: Connect, _settings: dict[str, str]
    ) -> None:
        client, neighbour = _connect(), _connect(namespace=_settings["namespace"] + "x")
        assert (client.save(prompt(3)).blocks, neighbour.save(prompt(3)).blocks) == (3, 3)
        left = 0 if client.connector.clear() else 3
        assert (client.load(prompt(3)).blocks, neighbour.load(prompt(3)).blocks) == (left, 3)
        assert (client.save(prompt(3)).blocks, client.load(prompt(3)).blocks) == (3, 3)

    def test_corrupt_block_ends_the_run_and_the_next_save_replaces_it(self, _connect: Connect) -> None:
        writer, reader = _connect(), _connect()
        with faults.injected(writer.backend, "save", faults.flipped_bit(3)):
            writer.save(prompt(8))
        loaded = reader.load(prompt(8))
        assert loaded.blocks == 3
        # A store that checks blocks in the background may have dropped it already.
        assert loaded.reason == "corrupt" or (loaded.reason, writer.lookup(prompt(8))) == ("miss", 3)
        assert reader.save(prompt(8), start=3).blocks == 5
        assert (writer.load(prompt(8)).blocks, reader.lookup(prompt(8))) == (8, 8)

    def test_errors_leak_nothing_and_store_nothing_unwritten(self, _connect: Connect) -> None:
        client = _connect()
        for name in range(40):  # more than a backend is likely to have buffers
            with faults.injected(client.backend, "save", faults.error):
                assert client.save(prompt(2, name)).blocks == 0
            assert (client.lookup(prompt(2, name)), client.save(prompt(2, name)).blocks) == (0, 2)
            with faults.injected(client.backend, "load", faults.error):
                assert client.load(prompt(2, name)).blocks == 0
            assert client.load(prompt(2, name)).blocks == 2

    def test_load_that_outlives_its_call_leaves_the_engine_alone(self, _connect: Connect) -> None:
        client, hang = _connect(), faults.Hang("load")
        client.save(prompt(4))
        with faults.injected(client.backend, "load", hang), ExitStack() as stack:
            stack.callback(hang.release)
            call = client.connector._load(prompt(4), client.engine.table, 0, None)
            hang.wait_until_reached()
            call.end_by(0)  # what the deadline does, without the wait
            assert call.result().reason == "timeout"
            client.scribble()
        assert (client.engine.memory == SCRIBBLE).all(), "the engine's memory was written after the call was over"
        assert client.load(prompt(4)).blocks == 4

    def test_save_that_outlives_its_call_stores_its_own_bytes_or_nothing(self, _connect: Connect) -> None:
        client, hang = _connect(), faults.Hang("save")
        with faults.injected(client.backend, "save", hang), ExitStack() as stack:
            stack.callback(hang.release)
            call = client.connector._save(prompt(4), client.compute(prompt(4)), 0, None)
            hang.wait_until_reached()
            call.end_by(0)
            assert call.result().blocks == 0, "blocks were reported before they were stored"
            other = client.connector.save_async(prompt(4, 1), client.compute(prompt(4, 1)))
            wait([other], _SHORT_TIMEOUT)  # but no longer, as a backend may take one save at a time
        assert other.result().blocks == 4
        assert client.load(prompt(4)).reason in (None, "miss")
        assert client.load(prompt(4, 1)).blocks == 4

    def test_random_histories_match_a_model_of_the_store(self, _connect: Connect) -> None:
        machine.run([_connect(), _connect()])

    def test_inventory_counts_the_blocks_of_its_namespace_or_refuses(
        self, _connect: Connect, _settings: dict[str, str]
    ) -> None:
        client, neighbour = _connect(), _connect(namespace=_settings["namespace"] + "x")
        client.save(prompt(1))  # with which the core may store blocks of its own
        questions: list[inventories.Question] = [lambda tier: tier.usage(), lambda tier: tier.verify(False)]
        for name, question in enumerate(questions, 1):
            before = inventories.totals(client, question)
            assert (client.save(prompt(5, name)).blocks, neighbour.save(prompt(3, name)).blocks) == (5, 3)
            if after := inventories.totals(client, question):
                # One tier is enough, as a slower one may get its blocks later.
                grown = [tier for tier in after if after[tier].blocks - before[tier].blocks == 5]
                assert grown, f"five blocks were saved, and the counts went from {before} to {after}"
                assert after[grown[0]].bytes - before[grown[0]].bytes >= 5 * client.scope.layout.block_bytes
                assert not any(count.bad_blocks for count in after.values()), "an intact block was called bad"
            assert client.load(prompt(5, name)).blocks == 5

    def test_inventory_tells_stored_keys_from_missing_ones_or_refuses(self, _connect: Connect) -> None:
        client = _connect()
        assert (client.save(prompt(2)).blocks, client.save(prompt(4), start=3).blocks) == (2, 1)
        if answers := inventories.statuses(client, prompt(5)):
            assert [Status.OK, Status.OK, Status.MISS, Status.OK, Status.MISS] in answers
        assert client.load(prompt(5)).blocks == 2

    def test_inventory_lists_and_removes_scopes_as_declared(self, _connect: Connect) -> None:
        chosen, other = _connect(), _connect(Engine(dtype="int8"))
        assert (chosen.save(prompt(3)).blocks, other.save(prompt(3)).blocks) == (3, 3)
        if type(chosen.backend).lists_scopes:
            assert inventories.listed_scopes(chosen) >= {chosen.scope, other.scope}, "see lists_scopes"
        tiers = inventories.tiers_of(chosen)
        if removes := bool(tiers) and all(tier.can_remove for tier in tiers):
            for tier in tiers * 2:  # as `kvconnector clear` does, since a block may be moving between tiers
                list(tier.remove(lambda scope: scope == chosen.scope))
        assert (chosen.load(prompt(3)).blocks, other.load(prompt(3)).blocks) == (0 if removes else 3, 3)

    def test_inventory_finds_damage_in_the_store_or_refuses(
        self, _connect: Connect, damage: Callable[[], None]
    ) -> None:
        client = _connect()
        assert client.save(prompt(3)).blocks == 3
        damage()
        assert not any(Status.OK in answer for answer in inventories.statuses(client, prompt(3)))
        if found := inventories.totals(client, lambda tier: tier.verify(False)):
            assert sum(count.bad_blocks for count in found.values()) >= 3
        if found and client.backend.can_remove:
            assert inventories.totals(client, lambda tier: tier.verify(True)) == found, "only `drop` may delete"
            assert client.lookup(prompt(3)) == 0, "`drop` left a damaged block"
        assert client.load(prompt(3)).blocks == 0

    def test_damage_in_the_store_is_never_loaded_and_saves_repair_it(
        self, _connect: Connect, damage: Callable[[], None]
    ) -> None:
        writer, reader = _connect(), _connect()
        writer.save(prompt(3))
        damage()
        assert reader.load(prompt(3)).blocks == 0
        for repaired in (1, 2, 3):  # a load need not read beyond its first bad block
            assert reader.save(prompt(3)).blocks == 3
            assert reader.load(prompt(3)).blocks >= repaired
        assert _connect().load(prompt(3)).blocks == 3

    def test_outage_costs_only_misses_and_hits_resume_after_it(
        self, _connect: Connect, outage: Callable[[], AbstractContextManager[object]]
    ) -> None:
        client = _connect(timeout=_SHORT_TIMEOUT)
        _eventually(lambda: client.save(prompt(4)).blocks == 4, "nothing could be saved before the outage")
        with outage():
            assert client.load(prompt(4)).reason in ("miss", "timeout", "unavailable")
            assert client.save(prompt(4, 1)).blocks == 0
            assert client.lookup(prompt(4)) == 0
        _eventually(
            lambda: client.save(prompt(4, 2)).blocks == client.load(prompt(4, 2)).blocks == 4, "hits did not resume"
        )
        assert client.load(prompt(4, 1)).reason != "corrupt", "a save that was cut off left a damaged block"


def _eventually(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.05)
