"""vLLM's own EngineCore and scheduler over stand-in workers, and a store whose calls the tests can hold or break."""

import copy
import itertools
import pickle
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future

from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from kvconnector.local.backend import LocalBackend
from tests.plugins.vllm.interface.kinds import BLOCK, KINDS
from tests.plugins.vllm.interface.worker import Worker, answer
from tests.plugins.vllm.models import VOCABULARY

PATIENCE = 120
OURS = {"kv_connector": "kvconnector", "kv_role": "kv_both"}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(2, VOCABULARY), k=length)


class Faults:
    """Runs `before[verb](request)` ahead of each call to the real embedded store, on the store's own thread."""

    def __init__(self, monkeypatch):
        self.before, self.calls, self.holds = {}, Counter(), []
        for verb in ("lookup", "load", "save", "prefetch"):
            monkeypatch.setattr(LocalBackend, verb, self._wrap(verb, getattr(LocalBackend, verb)))

    def _wrap(self, verb, method):
        def call(backend, request):
            if not request.transient:
                self.calls[verb] += 1
                self.before.get(verb, lambda _: None)(request)
            method(backend, request)

        return call

    def hold(self, verb, shard=""):
        """Stop the calls for a shard. Returns the events `reached` and `released`."""
        reached, released = threading.Event(), threading.Event()

        def wait(request):
            if shard in request.layout.shard:
                reached.set()
                released.wait(PATIENCE)

        self.before[verb] = wait
        self.holds.append(released)
        return reached, released

    def fail(self, verb):
        def refuse(_):
            raise RuntimeError("injected")

        self.before[verb] = refuse

    def lose(self, place, shard=""):
        """Make loads miss one block, as if it had been evicted since the lookup."""

        def forget(request):
            if shard in request.layout.shard:
                request.wanted = [wanted for wanted in request.wanted if wanted != place]

        self.before["load"] = forget


class Workers(Executor):
    """Messages are pickled, as they would be between processes."""

    layers = kernel_block_size = None
    heads = ()

    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.workers = [Worker(self.vllm_config, at, self.layers, self.kernel_block_size, self.heads) for at in ranks]
        self.news = []

    def collective_rpc(self, method, *_, **__):
        return [None] * len(self.workers)

    def check_health(self):
        pass

    def compile_or_warm_up_model(self):
        pass

    def get_kv_cache_specs(self):
        return [worker.specs for worker in self.workers]

    def determine_available_memory(self):
        return [1 << 30] * len(self.workers)

    def initialize_from_config(self, configs):
        for worker, config in zip(self.workers, configs, strict=True):
            worker.initialize_from_config(config)

    def get_kv_connector_handshake_metadata(self):
        shards = (worker.connector.get_handshake_metadata() for worker in self.workers)
        size = self.parallel_config.tensor_parallel_size
        return [shard and {divmod(rank, size): _sent(shard)} for rank, shard in enumerate(shards)]

    def execute_model(self, step, non_block=False):
        outputs = [_sent(worker.execute(_sent(step))) for worker in self.workers]
        self._output = Future()
        self._output.set_result(self.kv_output_aggregator.aggregate(outputs))
        self.news.append(self._output.result().kv_connector_output)
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def take_draft_token_ids(self):
        drafts, self.workers[0].drafts = self.workers[0].drafts, {}
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def sleep(self, level=1):
        for worker in self.workers:
            worker.connector.unregister_kv_caches()
            for words in worker.words.values():
                words[:] = 0


def _sent(message):
    return pickle.loads(pickle.dumps(message))


def configure(model, *, blocks=128, chunk=256, asynchronous=False, caching=False, layout="LBNHC", **options):
    """`options` are `transfer`, `parallel` and `cache` for those configurations, or arguments of `VllmConfig`."""
    config = VllmConfig(
        model_config=copy.deepcopy(model) if isinstance(model, ModelConfig) else model_config(model),
        cache_config=CacheConfig(
            block_size=BLOCK, enable_prefix_caching=caching, num_gpu_blocks_override=blocks, **options.pop("cache", {})
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=512, is_encoder_decoder=False, max_num_batched_tokens=chunk, max_num_seqs=8
        ),
        parallel_config=ParallelConfig(**options.pop("parallel", {})),
        device_config=DeviceConfig("cpu"),
        load_config=options.pop("load_config", LoadConfig()),
        kv_transfer_config=KVTransferConfig(**options.pop("transfer", OURS)),
        **options,
    )
    # The CPU platform has just turned these off or chosen them, and a GPU would not have.
    config.scheduler_config.async_scheduling = asynchronous
    config.cache_config.kv_cache_layout = layout
    return config


def model_config(folder, **options):
    return ModelConfig(str(folder), **{"skip_tokenizer_init": True, "max_model_len": 512, "dtype": "float16"} | options)


class Rig:
    """One engine. Unless a test says otherwise, every request's answer is checked when it ends."""

    def __init__(self, model, kind="full", *, kernel_block_size=None, heads=(), adjust=lambda config: None, **options):
        layers = KINDS[kind] if isinstance(kind, str) else kind
        has_state = any(getattr(spec, "mamba_cache_mode", None) == "align" for spec in layers)
        options |= {"caching": True} if has_state else {}
        self.config = model if isinstance(model, VllmConfig) else configure(model, **options)
        if has_state:
            self.config.cache_config.mamba_cache_mode = "align"
        adjust(self.config)
        executor = type(
            "Workers", (Workers,), {"layers": layers, "kernel_block_size": kernel_block_size, "heads": heads}
        )
        self.core = EngineCore(self.config, executor, log_stats=True)
        self.scheduler, self.workers = self.core.scheduler, self.core.model_executor.workers
        self.connector, self.pool = self.scheduler.connector, self.scheduler.kv_cache_manager.block_pool
        self.generated, self.ended, self.cached, self.stats = defaultdict(list), {}, {}, []
        self.hit_sources = Counter()
        self._names, self._expected = itertools.count(), {}

    def add(self, tokens, count=2, *, marks=None, content=None, context=None, sampling=None, **fields):
        """`content` and `context` tell the stand-in model what else the KV depends on, at a position or throughout."""
        name = f"request-{next(self._names)}"
        extra = {"kv_transfer_params": marks, "content": content or {}} | ({"context": context} if context else {})
        params = SamplingParams(max_tokens=count, extra_args=extra, **sampling or {})
        if tokens and not content and not fields.get("prompt_is_token_ids") and not sampling:
            self._expected[name] = answer(tokens, count, context or self.workers[0].weights)
        self.core.add_request(
            Request(name, tokens, params, None, block_hasher=self.core.request_block_hasher, **fields)
        )
        return name

    def step(self):
        outputs, computed = self.core.step_fn()
        self.core.post_step(computed)
        for batch in (outputs or {}).values():
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                self.stats.append(batch.scheduler_stats.kv_connector_stats)
            if batch.scheduler_stats and batch.scheduler_stats.connector_prefix_cache_stats:
                self.hit_sources.update(batch.scheduler_stats.connector_prefix_cache_stats.hits_by_source)
            for output in batch.outputs:
                self._take(output)

    def _take(self, output):
        name = output.request_id
        self.generated[name] += output.new_token_ids
        if output.prefill_stats:
            self.cached[name] = output.prefill_stats.num_external_cached_tokens
        if output.finished:
            assert name not in self.ended and str(output.finish_reason) != "error"
            assert self.generated[name] == self._expected.get(name, self.generated[name])
            self.ended[name] = output

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        """Run until the engine would go to sleep, and see that every block is back."""
        self.until(lambda: not self.scheduler.has_requests() and not self.core.batch_queue)
        assert self.free == self.pool.num_gpu_blocks - 1
        assert not self.scheduler.requests

    def run(self, tokens, count=2, **options):
        """Run one request to its end, and return how many of its tokens came from the store."""
        name = self.add(tokens, count, **options)
        self.drain()
        assert name in self.ended
        return self.cached[name]

    def abort(self, name):
        self.core.abort_requests([name])

    @property
    def free(self):
        return self.pool.get_num_free_blocks()

    @property
    def completions(self):
        """The request named by each completion that reached the scheduler."""
        news = self.core.model_executor.news
        return [name for item in news for name in [*(item.finished_recving or ()), *(item.finished_sending or ())]]

    def count(self, name, *labels):
        rows = (row for stats in self.stats for row in stats.get("KVConnectorPlugin", stats).get("rows", ()))
        return sum(number for found, values, number in rows if found == name and values[: len(labels)] == list(labels))

    def close(self):
        for connector in [*(worker.connector for worker in self.workers), self.connector]:
            connector.shutdown()
