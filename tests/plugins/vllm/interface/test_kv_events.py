"""vLLM's stream of KV events, as a strict consumer and Dynamo's real indexer read it."""

import random
import tempfile
import threading
from itertools import takewhile

import msgspec
import pytest
from vllm.config import KVEventsConfig, ParallelConfig, SpeculativeConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvconnector as kvc
from kvconnector.dispatch.watch import follower, tier_view
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.kinds import BLOCK
from tests.plugins.vllm.interface.rig import model_config, prompt
from tests.routers import dynamo
from tests.routers.ledger import Ledger, held_by_tier
from tests.support import eventually, run

CLEAR = "Engine().connect().clear()"
TWO_RANKS = {"parallel": {"tensor_parallel_size": 2}}


class Stream(Ledger):
    """Sees each batch on its way to vLLM's publisher."""

    def __init__(self, rig):
        super().__init__()
        self.events, publisher, lock = [], rig.scheduler.kv_event_publisher, threading.Lock()
        publish = publisher.publish

        def note_and_publish(batch):
            with lock:
                for event in batch.events:
                    self.read(event)
                publish(batch)

        publisher.publish = note_and_publish

    def read(self, event):
        if isinstance(event, AllBlocksCleared):
            self.clear()
        elif event.medium != "GPU":
            parent = getattr(event, "parent_block_hash", None)
            names = [(event.group_idx, name) for name in event.block_hashes]
            self.note(event.medium, isinstance(event, BlockStored), names, parent and (event.group_idx, parent))
        self.events.append(event)

    def stored(self, medium):
        """One event's fields for each block, by its group and hash."""
        blocks = {}
        for event in list(self.events):
            if isinstance(event, BlockStored) and event.medium == medium:
                fields, size = msgspec.structs.asdict(event), event.block_size
                for place, name in enumerate(event.block_hashes):
                    blocks[event.group_idx, name] = fields | {
                        "block_hashes": name,
                        "medium": None,
                        "parent_block_hash": [event.parent_block_hash, *event.block_hashes][place],
                        "token_ids": event.token_ids[place * size : (place + 1) * size],
                        "extra_keys": event.extra_keys[place],
                        "lookahead_token_ids": event.lookahead_token_ids and event.lookahead_token_ids[place],
                    }
        return blocks


@pytest.fixture
def start_publishing(start, monkeypatch):
    monkeypatch.setattr(follower, "_SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(follower, "_LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(tier_view, "_HUNG_SECONDS", 120)
    rigs = []
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short

        def start_publishing(kind="full", name=0, **options):
            events = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"ipc://{sockets}/{name}")
            rigs.append(rig := start(kind, kv_events_config=events, **options))
            rig.stream = Stream(rig)
            return rig

        start_publishing.sockets = sockets
        yield start_publishing
        for rig in rigs:
            if rig.scheduler.kv_event_publisher._running:
                rig.scheduler.kv_event_publisher.shutdown()


def image(offset, length, digit):
    place = PlaceholderRange(offset, length)
    return MultiModalFeatureSpec(data=None, modality="image", identifier=digit * 64, mm_position=place)


@pytest.mark.parametrize("case", ["plain", "salt", "adapter", "images", "sliding", "mamba", "two ranks", "draft"])
def test_a_stored_block_is_described_as_vllm_describes_it_on_the_gpu(start_publishing, case, llama, tmp_path):
    options, fields = {}, {}
    if case == "salt":
        fields = {"cache_salt": "tenant"}
    elif case == "adapter":
        fields = {"lora_request": LoRARequest("name", 7, models.adapter(tmp_path / "adapter", 0))}
    elif case == "images":
        fields = {"mm_features": [image(20, 30, "a"), image(70, 5, "b")]}
    elif case == "two ranks":
        options = TWO_RANKS
    elif case == "draft":
        target = {"target_model_config": model_config(llama), "target_parallel_config": ParallelConfig()}
        options = {
            "speculative_config": SpeculativeConfig(**target, model=llama, method="eagle", num_speculative_tokens=2)
        }
    rig = start_publishing(case if case in ("sliding", "mamba") else "full", caching=True, **options)
    rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
    full = [group.number for group in rig.connector._scheduler._groups.members if group.window is None]
    if case != "images":
        rig.run(prompt(3 * BLOCK + 2), **fields)
    rig.run(prompt(3 * BLOCK + 2) + prompt(3 * BLOCK, 1), 2 * BLOCK + 4, **fields)
    eventually(lambda: len(rig.stream.known("CPU")) == 8 * len(full))
    on_gpu = rig.stream.stored("GPU")
    assert rig.stream.stored("CPU") == {name: on_gpu[name] for name in rig.stream.known("CPU")}


def test_an_idle_engine_withdraws_what_another_process_clears_and_announces_what_another_stores(
    start_publishing, start
):
    rig = start_publishing()
    rig.run(prompt(100))
    announced = eventually(lambda: len(known := rig.stream.known("CPU")) == 6 and known)
    run(CLEAR)
    eventually(lambda: not rig.stream.known("CPU"))
    start().run(prompt(100))
    eventually(lambda: rig.stream.known("CPU") == announced)
    assert [isinstance(event, AllBlocksCleared) for event in rig.stream.events].count(True) == 1
    assert isinstance(rig.stream.events[0], AllBlocksCleared)


def test_blocks_are_announced_again_after_vllm_has_cleared_its_own_cache(start_publishing):
    rig = start_publishing(caching=True)
    rig.run(prompt(100))
    eventually(lambda: len(rig.stream.known("CPU")) == 6)
    assert rig.core.reset_prefix_cache()
    eventually(lambda: rig.stream.announcements == 12)
    rig.run(prompt(100))
    assert len(rig.stream.known("CPU")) == 6


def test_blocks_of_earlier_weights_are_withdrawn(start_publishing):
    rig = start_publishing()
    rig.run(prompt(100))
    eventually(lambda: len(rig.stream.known("CPU")) == 6)
    rig.core.set_weight_version("next")
    rig.run(prompt(5))
    eventually(lambda: not rig.stream.known("CPU"))


def test_without_the_flag_nothing_is_followed(start):
    start().run(prompt(100))
    assert all(thread.name != "kvconnector-watch" for thread in threading.enumerate())


def await_subscriber(rig, indexer, worker):
    """ZeroMQ drops what is published before the indexer has subscribed."""
    tokens, publisher = [1] * BLOCK, rig.scheduler.kv_event_publisher

    def is_heard():
        publisher.publish(KVEventBatch(0.0, [BlockStored([1], None, tokens, BLOCK, None, "GPU", None)]))
        return indexer.claims(worker, tokens)[0]

    eventually(is_heard)


def test_dynamo_knows_what_two_engines_hold_after_evictions_a_clear_and_a_restart(
    start_publishing, monkeypatch, tmp_path
):
    monkeypatch.setenv("KVC_DRAM_SIZE", "1MB")
    monkeypatch.setenv("KVC_DISK_SIZE", "4MB")
    chance, conversations, seen = random.Random(0), [[]], [[], []]
    rigs = [start_publishing(name=worker, **TWO_RANKS) for worker in range(2)]
    endpoints = [f"ipc://{start_publishing.sockets}/{worker}" for worker in range(2)]
    with dynamo.indexer(tmp_path / "indexer.log", BLOCK, endpoints) as indexer:
        for worker, rig in enumerate(rigs):
            await_subscriber(rig, indexer, worker)
        for step in range(120):
            if step == 30:
                run(CLEAR)
            if step == 70:
                rigs[1].core.shutdown()
                rigs[1], seen[1] = start_publishing(name=1, **TWO_RANKS), []
                indexer.register_again(1)
                await_subscriber(rigs[1], indexer, 1)
            earlier = chance.choice(conversations[-25:])[: chance.choice([0, chance.randrange(300), 300])]
            tokens, worker = earlier + prompt(chance.randrange(BLOCK, 170), step), chance.randrange(2)
            name = rigs[worker].add(tokens, 20)
            rigs[worker].drain()
            conversations.append(tokens + rigs[worker].generated[name])
            seen[worker].append(conversations[-1])
        scopes = rigs[0].connector._scheduler.store.connector._model_scopes.scopes().full
        prefixes = {tuple(tokens): kvc.Prefix.from_tokens(tokens, BLOCK).keys for tokens in conversations[1:]}
        asked = {key for keys in prefixes.values() for key in keys}

        def truth(held, worker, tokens):
            """Dynamo counts the leading blocks in DRAM, and then those that follow them on the disk."""
            keys = list(takewhile({key for each in seen[worker] for key in prefixes[tuple(each)]}.__contains__, tokens))
            in_dram = len(list(takewhile(held["dram"].__contains__, keys)))
            on_disk = len(list(takewhile(held["disk"].__contains__, keys[in_dram:])))
            return 0, in_dram * BLOCK, (in_dram + on_disk) * BLOCK

        def agreed():
            held = held_by_tier(scopes, asked)
            cases = [(worker, tokens, keys) for worker in range(2) for tokens, keys in prefixes.items()]
            return held if all(indexer.claims(w, tokens) == truth(held, w, keys) for w, tokens, keys in cases) else None

        held = eventually(agreed)
        assert held["dram"] and held["disk"] - held["dram"] and len(asked - held["disk"]) > len(asked) / 3
        assert all(rig.stream.known("CPU") and rig.stream.known("STORAGE") for rig in rigs)
