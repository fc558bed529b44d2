"""A whole engine publishes KV events, and Dynamo's real indexer reads them."""

import tempfile

from vllm.config import KVEventsConfig

from tests.plugins.vllm.engine.process import TINY, Engine, prompt
from tests.routers import dynamo
from tests.support import eventually, run

TEXT = prompt(300)
TOKENS = TEXT["prompt_token_ids"]


def test_a_router_sees_the_store_past_a_reset_of_vllms_cache_and_until_it_is_cleared(llama, tmp_path):
    with (
        tempfile.TemporaryDirectory() as sockets,
        dynamo.indexer(tmp_path / "log", 32, [f"ipc://{sockets}/0"]) as router,
    ):
        events = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"ipc://{sockets}/0")
        with Engine(llama, **TINY, enable_prefix_caching=True, kv_events_config=events) as engine:
            # A reset announces everything again, and ZeroMQ drops what comes before the indexer has subscribed.
            eventually(lambda: engine.reset() and engine.generate([TEXT]) and router.claims(0, TOKENS)[0])
            assert engine.reset()
            eventually(lambda: router.claims(0, TOKENS) == (0, 288, 288))
            run("Engine().connect().clear()")
            eventually(lambda: router.claims(0, TOKENS) == (0, 0, 0))
