"""A store that is slower than computing."""

import time

from tests.plugins.vllm.engine.process import TINY, Engine, assert_same, cached, prompt

PROMPTS = [prompt(300, seed) for seed in range(5)]


def test_throttled_store_is_declined_and_used_again_once_it_is_fast(llama, monkeypatch):
    monkeypatch.delenv("KVC_DECLINE_SLOW_HITS")
    with Engine(llama, **TINY) as engine:
        engine.generate([prompt(300, seed=9)], count=1)
        began = time.monotonic()
        expected = engine.generate(PROMPTS, count=1)
        saved = engine.metric("bytes_total", operation="save")
        # However busy the machine is, one load now takes longer than computing all five prompts did.
        engine.throttle(time.monotonic() - began + 0.1)
        answers = engine.generate(PROMPTS, count=1)
        assert_same(answers, expected)
        assert cached(answers) == [288, 288, 288, 0, 0]
        assert engine.metric("cut_short_total", operation="load", reason="declined") == 2
        assert engine.metric("tokens_declined_total") == 2 * 288
        assert engine.metric("bytes_total", operation="save") == saved > 0
        engine.throttle(0)
        answers = engine.generate(PROMPTS, count=1)
        assert_same(answers, expected)
        assert cached(answers) == [288] * 5
