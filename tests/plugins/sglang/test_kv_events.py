"""The store's pages in SGLang's stream of KV events."""

import json
import tempfile
import time
from types import SimpleNamespace

import pytest

from tests.plugins.sglang import tiny_models
from tests.plugins.sglang.harness import PAGE, serving, tokens
from tests.plugins.sglang.server import PAGE as SERVER_PAGE
from tests.plugins.sglang.server import STORED, launch, prompt
from tests.routers import dynamo
from tests.support import eventually, run

# isort: split
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored

PUBLISHING = {"kv_events_config": '{"publisher": "zmq"}'}
CLEAR = "Engine().connect().clear()"
TWO_RANKS = ["--tp-size", 2]


def taken(storage, count):
    events = []
    eventually(lambda: events.extend(storage.take_kv_events()) or len(events) >= count)
    return [(type(event), *event.block_hashes) for event in events]


def test_pages_that_another_server_stored_are_announced_once_they_are_read(model):
    with serving(model) as other:
        assert other.backup(tokens(4)) == 4 and not other.storage.publishes_kv_events
    with serving(model, options=PUBLISHING) as rank:
        storage, keys = rank.storage, rank.keys(tokens(5))
        pages = {key: BlockStored([at + 1], at or None, [at] * PAGE, PAGE, None) for at, key in enumerate(keys)}
        described = SimpleNamespace(prefix_keys=None, extra_info={"kv_event_metadata": pages})
        assert storage.batch_get_v1(keys, rank.slots("kv", 5), described).count(True) == 4
        stored, removed = ([(kind, name) for name in range(1, 5)] for kind in (BlockStored, BlockRemoved))
        assert taken(storage, 4) == stored
        storage.mem_pool_host.clear()
        eventually(lambda: storage.pending_kv_events() >= 8)
        assert sorted(taken(storage, 4), key=lambda event: event[1]) == removed
        assert taken(storage, 4) == stored


def test_a_pipeline_starts_without_events_as_sglang_would_refuse_them(model, caplog):
    with serving(model, stages=2, options=PUBLISHING) as rank:
        assert not rank.storage.publishes_kv_events
    assert "publishes no KV events" in caplog.text


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("write_model", "flags"),
    [
        pytest.param(tiny_models.llama, [], id="one rank"),
        pytest.param(tiny_models.llama, TWO_RANKS, id="two ranks", marks=pytest.mark.slow),
        pytest.param(tiny_models.deepseek, TWO_RANKS, id="MLA, two ranks", marks=pytest.mark.slow),
    ],
)
def test_dynamo_sees_the_store_past_a_flush_and_until_it_is_cleared(tmp_path, write_model, flags):
    with tempfile.TemporaryDirectory() as sockets:
        endpoint = f"ipc://{sockets}/0"
        events = ["--kv-events-config", json.dumps({"publisher": "zmq", "endpoint": endpoint})]
        with (
            dynamo.indexer(tmp_path / "indexer.log", SERVER_PAGE, [endpoint]) as router,
            launch(tmp_path / "server.log", write_model(tmp_path / "model"), *events, *flags) as server,
        ):
            hit = server.compute("a")

            def is_announced():
                """A flush announces everything again, and ZeroMQ drops what comes before the indexer has subscribed."""
                server.flush()
                time.sleep(0.5)
                return router.claims(0, prompt("a")) == (0, 0, STORED)

            eventually(is_announced)
            assert server.ask("a") == hit
            server.flush()
            eventually(lambda: router.claims(0, prompt("a")) == (0, 0, STORED))
            run(CLEAR)
            eventually(lambda: router.claims(0, prompt("a")) == (0, 0, 0))
