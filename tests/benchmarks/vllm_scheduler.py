"""Measures a connector's CPU time in vLLM's real scheduler, for kvconnector and for vLLM's `OffloadingConnector`.

Counted for both, in the scheduler's process:
- every call that the scheduler makes to the connector, and whatever the connector adds to the cache manager's
  `cache_blocks`, by wrapping it;
- pickling each step's metadata once, and unpickling and merging every rank's report;
- all CPU time of the process's other threads, until they have come to rest.
vLLM's own work, such as hashing and allocating blocks, is not counted. No worker runs and no KV moves: every rank
reports each job as done in the step that carries it, and sends no metrics.

The figures:
- New request, miss: all requests arrive at once and end with their first token. This is the time of all the steps
  that they take, with their saves, divided by the number of requests.
- New request, hit: the same for prompts that are stored on every rank, in DRAM. They arrive in waves of different
  prompts, and vLLM's own prefix cache is emptied between the waves.
- Step: all requests generate tokens. This is the mean over enough steps for kvconnector to save a batch of each
  request's output. With its default settings, which are used here, `OffloadingConnector` saves no output.
"""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_LOGGING_LEVEL="ERROR", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import argparse
import copy
import functools
import gc
import inspect
import itertools
import pickle
import socket
import tempfile
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.plugins import load_general_plugins
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

import kvconnector as kvc
from kvconnector_vllm.messages import Outcome, Report, Shard
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.kinds import BLOCK, full
from tests.plugins.vllm.interface.rig import Workers, configure, model_config

CHUNK = 8192  # vLLM's default for a server on an H100
WAVE = 8
VOCABULARY = 128_000
MODEL = kvc.ModelIdentity("benchmark")
create_connector = KVConnectorFactory.create_connector


def nothing(*_, **__):
    pass


class Meter:
    """Adds up the calling thread's CPU time in the functions that it wraps, by name."""

    def __init__(self):
        self.seconds, self.calls, self._is_inside = Counter(), Counter(), False

    def wrap(self, name, function):
        def timed(*arguments, **options):
            if self._is_inside:
                return function(*arguments, **options)
            self._is_inside, began = True, time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                self.seconds[name] += time.thread_time() - began
                self.calls[name] += 1
                self._is_inside = False

        return timed

    def take(self):
        """Return the seconds by name since the last call, less the cost of reading the clock."""
        idle = Meter()
        timed = idle.wrap("", nothing)
        for _ in range(1000):
            timed()
        overhead = idle.seconds[""] / 1000
        seconds = {name: max(0.0, spent - overhead * self.calls[name]) for name, spent in self.seconds.items()}
        self.seconds.clear()
        self.calls.clear()
        return seconds


def other_threads():
    """Return the CPU time of the other threads, once they have come to rest."""
    before = -1.0
    while (now := time.process_time() - time.thread_time()) - before > 0.001:
        before = now
        time.sleep(0.05)
    return now


class NoWorkers(Workers):
    """An executor that only describes the cache. `Engine` takes the steps."""

    def _init_executor(self):
        self.workers = [SimpleNamespace(specs={"model.layers.0.attn": full()})] * self.parallel_config.world_size

    def initialize_from_config(self, configs):
        pass

    def get_kv_connector_handshake_metadata(self):
        return None


class Engine:
    """vLLM's scheduler with one connector. A subclass stands in for that connector's workers."""

    def __init__(self, model, options):
        self.options, self.meter, self.moved, self._names = options, Meter(), Counter(), itertools.count()
        self.blocks = options.requests * (options.tokens + options.steps + 8 * BLOCK + options.requests) // BLOCK
        parallel = {"tensor_parallel_size": options.ranks}
        config = configure(model, blocks=self.blocks, caching=True, parallel=parallel, transfer=self.transfer())
        config.scheduler_config.max_num_seqs = options.requests
        config.scheduler_config.max_num_batched_tokens = config.scheduler_config.max_num_scheduled_tokens = CHUNK
        with mock.patch.object(KVConnectorFactory, "create_connector", self._metered_connector):
            engine = core.EngineCore(config, NoWorkers, log_stats=True)
        self.scheduler, self._hasher = engine.scheduler, engine.request_block_hasher
        self._send = self.meter.wrap("messages", functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL))
        self._receive = self.meter.wrap("messages", self._merge)

    def _metered_connector(self, *arguments, **options):
        connector = create_connector(*arguments, **options)
        bind = connector.bind_kv_cache_manager

        def bind_apart(manager):
            """Have the connector wrap a `cache_blocks` that does nothing, so that vLLM's own is not counted."""
            own = manager.coordinator.cache_blocks
            manager.coordinator.cache_blocks = nothing
            bind(manager)
            is_wrapped = manager.coordinator.cache_blocks is not nothing
            added = self.meter.wrap("cache_blocks", manager.coordinator.cache_blocks)

            def both(*given, **named):
                added(*given, **named)
                return own(*given, **named)

            manager.coordinator.cache_blocks = both if is_wrapped else own

        for name, member in (vars(KVConnectorBase_V1) | vars(SupportsHMA)).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(connector, name, self.meter.wrap(name, getattr(connector, name)))
        connector.bind_kv_cache_manager = bind_apart
        return connector

    @staticmethod
    def _merge(reports):
        return functools.reduce(lambda one, other: one.aggregate(other), map(pickle.loads, reports))

    def add(self, prompt, count):
        """`prompt` has the tokens and their block hashes, which vLLM computes before the scheduler sees a request."""
        tokens, hashes = prompt
        params = SamplingParams(max_tokens=count, ignore_eos=True)
        request = Request(str(next(self._names)), list(tokens), params, None)
        request._block_hasher, request.block_hashes = self._hasher, hashes.copy()
        request.update_block_hashes()
        hashes[:] = request.block_hashes
        self.scheduler.add_request(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        self.moved["bytes"] += len(self._send(step.kv_connector_metadata))
        loaded, report = self.answer(step.kv_connector_metadata)
        merged = report and self._receive([pickle.dumps(report)] * self.options.ranks)
        names = list(step.num_scheduled_tokens)
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        news = KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=merged)
        order = {name: at for at, name in enumerate(names)}
        self.scheduler.update_from_output(step, ModelRunnerOutput(names, order, sampled, kv_connector_output=news))
        if not names and not loaded:
            time.sleep(0.01)  # the shortest step of a GPU that has other work

    def run(self, prompts):
        for prompt in prompts:
            self.add(prompt, 1)
        while self.scheduler.has_requests():
            self.step()

    def forget(self):
        """Empty vLLM's own prefix cache, and tell the connector nothing."""
        pool = self.scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})

    def measure(self, work, count):
        """Return the seconds by part that `work` costs, and the blocks and bytes that it moves, divided by `count`."""
        before = other_threads()
        self.meter.take()
        self.moved.clear()
        work()
        seconds = self.meter.take() | {"other threads": other_threads() - before}
        return [{name: value / count for name, value in each.items()} for each in (seconds, self.moved)]


class Ours(Engine):
    label = "kvconnector"

    def __init__(self, model, options):
        super().__init__(model, options)
        tensor = torch.zeros(options.tokens // BLOCK, BLOCK, 2, dtype=torch.float16)
        self._caches = [kvc.PagedCache.from_tensors([tensor], BLOCK, shard=str(rank)) for rank in range(options.ranks)]
        shards = [Shard(cache.layout.shard, socket.gethostname(), MODEL, (cache.layout,)) for cache in self._caches]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, at): one for at, one in enumerate(shards)})

    def transfer(self):
        return {"kv_connector": "kvconnector", "kv_role": "kv_both"}

    def store(self, prompts):
        for cache in self._caches:
            with kvc.connect(MODEL, cache, timeout=120) as connector:
                for tokens, _ in prompts:
                    prefix = kvc.Prefix.from_tokens(tokens, BLOCK)
                    assert connector.save(prefix, range(len(prefix.keys))).reason is None

    def answer(self, step):
        outcomes = []
        for verb, jobs in (("loaded", step.loads), ("saved", step.saves)):
            for job in jobs:
                self.moved[verb] += job.end - job.start
                outcomes.append(Outcome(job.number, {"dram": job.end - job.start}, 0.001))
        return {job.request_id for job in step.loads}, Report(outcomes) if outcomes else None


class Offloading(Engine):
    label = "OffloadingConnector"

    def transfer(self):
        room = 3 * self.blocks * self.options.ranks * 4096  # so that it never evicts
        extra = {"cpu_bytes_to_use": room}
        return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}

    def store(self, prompts):
        self.run(prompts)

    def answer(self, step):
        self.moved["loaded"] += sum(len(job.dst_spec.block_ids) for job in step.load_jobs.values())
        self.moved["saved"] += sum(len(job.src_spec.block_ids) for job in step.store_jobs.values())
        done = dict.fromkeys([*step.load_jobs, *step.store_jobs], 1)
        return {job.req_id for job in step.load_jobs.values()}, OffloadingWorkerMetadata(done) if done else None


def figures(engine, prompts, options):
    """Yield each figure's name, its seconds by part, and what it moved."""
    prompt_blocks, stored, fresh = options.tokens // BLOCK, prompts[:WAVE], prompts[WAVE:]
    waves = -(-options.requests // WAVE)

    def hits():
        for _ in range(waves):
            engine.run(stored)
            engine.forget()

    engine.store(stored)
    engine.forget()
    seconds, moved = engine.measure(hits, waves * WAVE)
    assert moved["loaded"] >= prompt_blocks - 1, f"{engine.label} did not hit"
    yield "New request, hit", seconds, moved

    seconds, moved = engine.measure(lambda: engine.run(fresh), options.requests)
    assert not moved.get("loaded") and moved["saved"] >= prompt_blocks - 1, f"{engine.label} did not miss and save"
    yield "New request, miss", seconds, moved

    # vLLM's own cache still has these prompts, so they are soon all generating.
    requests = [engine.add(prompt, options.steps + 4 * options.requests) for prompt in fresh]
    while not all(request.num_output_tokens > 1 for request in requests):
        engine.step()
    seconds, moved = engine.measure(lambda: [engine.step() for _ in range(options.steps)], options.steps)
    assert len(engine.scheduler.running) == options.requests
    yield "Step", seconds, moved


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32768, help="in each prompt")
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()
    options.steps = max(options.tokens // 32, 2 * BLOCK) + 2 * BLOCK  # kvconnector saves output in such batches
    load_general_plugins()
    models.inspect_models_in_process()
    torch.set_num_threads(1)
    core.freeze_gc_heap = core.enable_envs_cache = nothing  # they are for a process that runs one engine
    words = list(range(VOCABULARY))  # shared, or the prompts' integers would take 270 MB
    drawn = np.random.default_rng(0).integers(2, VOCABULARY, (WAVE + options.requests, options.tokens))
    prompts = [([words[token] for token in row.tolist()], []) for row in drawn]
    results = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as dram:
        for name in [name for name in os.environ if name.startswith("KVC_")]:
            del os.environ[name]
        os.environ.update(KVC_DRAM_DIR=dram, KVC_DRAM_SIZE="1GB", KVC_DISK_DIR=f"{folder}/disk", KVC_TIMEOUT="120")
        heads = {"num_attention_heads": options.ranks, "max_position_embeddings": 4 * options.tokens + 4096}
        path = models.checkpoint(f"{folder}/model")
        model = model_config(path, max_model_len=heads["max_position_embeddings"], hf_overrides=heads)
        for kind in (Offloading, Ours):
            engine = kind(copy.deepcopy(model), options)
            gc.collect()
            gc.disable()  # a collection is charged to whichever call it interrupts, and walks all of vLLM's blocks
            for name, seconds, moved in figures(engine, prompts, options):
                results.setdefault(name, []).append(sum(seconds.values()))
                parts = ", ".join(f"{part} {1e3 * spent:.3f}" for part, spent in Counter(seconds).most_common(7))
                counts = ", ".join(f"{value:,.0f} {what}" for what, value in moved.items() if value)
                print(f"{engine.label}: {name}, in ms: {parts}. Blocks and message: {counts}", flush=True)
            engine.scheduler.connector.shutdown()
    print(f"\n{options.requests} requests of {options.tokens:,} tokens, {options.ranks} ranks\n")
    print("| CPU time | kvconnector, ms | OffloadingConnector, ms | Ratio |\n|---|---|---|---|")
    for name, (theirs, ours) in results.items():
        print(f"| {name} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
