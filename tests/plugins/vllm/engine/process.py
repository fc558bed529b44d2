"""A real vLLM engine in a process of its own, forked from one that has only imported vLLM."""

import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import pytest

from tests.plugins.vllm import models
from tests.support import metric, raise_time_floors

PATIENCE = 600
OURS = {"kv_connector": "kvconnector", "kv_role": "kv_both"}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CACHE_ROOT": f"{sys.prefix}/cache",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",  # compiling the log-probability kernel would take longer than all the rest
}
_DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
    "kv_transfer_config": OURS,
}
TINY = {"skip_tokenizer_init": True, "block_size": 32}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ]
)


def prompt(length, seed=0):
    return {"prompt_token_ids": random.Random(seed).choices(range(2, 256), k=length)}


@dataclass(frozen=True)
class Answer:
    tokens: list
    logprobs: list
    cached: int


def assert_same(answers, expected, tolerance=1e-3):
    """A random model's tokens can survive bad KV, and its log-probabilities cannot."""
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    for answer, right in zip(answers, expected, strict=True):
        assert answer.logprobs == pytest.approx(right.logprobs, abs=tolerance)


def cached(answers):
    return [answer.cached for answer in answers]


class Engine:
    """Has the methods of `_Inside`. The child gets this process's environment as it is now."""

    def __init__(self, model, **options):
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ), model, _DEFAULTS | options))
        self._process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._pipe.send((method, arguments, options))
            assert self._pipe.poll(PATIENCE), "the engine is stuck"
            failure, result = self._pipe.recv()
            assert not failure, failure
            return result

        return call

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._pipe.close()
        self._process.join(5 if kind else PATIENCE)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        assert kind or self._process.exitcode == 0


class _Inside:
    def __init__(self, model, options):
        from vllm import LLM

        # vLLM's Llava imports this for another model, and it needs torchvision.
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = mock.MagicMock()
        models.inspect_models_in_process()
        raise_time_floors()
        self._llm = LLM(model, **options)
        self._engine, self._outputs = self._llm.llm_engine, {}

    def generate(self, prompts, **options):
        """Answer the prompts one after another, each once the saves of the one before have ended."""
        answers = []
        for one in prompts:
            self.begin([one], **options)
            answers += self.finish()
            self.settle()
        return answers

    def begin(self, prompts, count=8, lora=None):
        """Queue a batch, and run it until its first request has ended."""
        import torch
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, detokenize=False)
        for one in prompts:
            if not isinstance(one, str) and "prompt_embeds" in one:
                one["prompt_embeds"] = torch.from_numpy(one["prompt_embeds"])
        self._llm.enqueue(prompts, params, lora_request=lora and LoRARequest(*lora), use_tqdm=False)
        while not self._outputs:
            self._step()

    def finish(self):
        while self._engine.has_unfinished_requests():
            self._step()
        outputs, self._outputs = self._outputs, {}
        return [outputs[number] for number in sorted(outputs)]

    def settle(self):
        """Keep stepping, as a server would, until every save has been reported."""
        while self._engine.engine_core.engine_core.scheduler.has_requests():
            self._step()

    def trust_own_cache(self):
        """Undo the check that keeps vLLM's own wrong hits out of the store."""
        from kvconnector_vllm.scheduler.provenance import Provenance

        Provenance.is_sound = lambda *_: True

    def throttle(self, seconds):
        """Make each load from the `local` backend take this much longer, and probe a slow tier only if it is 0."""
        from kvconnector.local.backend import LocalBackend
        from kvconnector_vllm.scheduler import speeds

        load = vars(self).setdefault("_load", LocalBackend.load)
        LocalBackend.load = lambda *arguments: (time.sleep(seconds), load(*arguments))[1]
        speeds._PROBE_SECONDS, speeds._PROBE_RATIO = PATIENCE if seconds else 0, 0

    def reset(self, **options):
        return self._llm.reset_prefix_cache(**options)

    def pause(self, scale=1, version=None):
        """Pause and resume. Meanwhile, `scale` the embeddings without telling vLLM, and set the weights' `version`."""
        core = self._engine.engine_core.engine_core
        core.pause_scheduler()
        core.model_executor.driver_worker.get_model().model.embed_tokens.weight.data.mul_(scale)
        if version:
            self._llm.update_weight_version(version)
        core.resume_scheduler()

    def reload(self, folder, version):
        core = self._engine.engine_core.engine_core
        core.pause_scheduler()
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        self._llm.update_weight_version(version)
        core.resume_scheduler()

    def metric(self, name, **labels):
        from prometheus_client import REGISTRY

        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        named = (sample for sample in samples if sample.name == f"vllm:kvconnector_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def saved_tokens(self, tier):
        """The worker's own count, which goes on while the engine takes no step."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return metric(get_kv_transfer_group()._worker._store, "tokens_saved_total", tier=tier)

    def close(self):
        self._engine.engine_core.shutdown()

    def _step(self):
        for output in self._engine.step():
            if output.finished:
                (text,) = output.outputs
                logprobs = [step[token].logprob for token, step in zip(text.token_ids, text.logprobs, strict=True)]
                self._outputs[int(output.request_id)] = Answer(list(text.token_ids), logprobs, output.num_cached_tokens)


def _serve(pipe, environment, model, options):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    inside = None
    with suppress(EOFError):
        while True:
            method, arguments, keywords = pipe.recv()
            try:
                inside = inside or _Inside(model, options)
                pipe.send((None, getattr(inside, method)(*arguments, **keywords)))
            except Exception:  # noqa: BLE001 - the test shows it
                pipe.send((traceback.format_exc(), None))
    if inside:
        inside.close()
