"""A multi-process vLLM engine that answers calls from the benchmark, and is paused between its turns."""

import multiprocessing
import os
import re
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it tells of the queues that it removes for forked engines
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
}
SECONDS_TO_START = 600
SECONDS_TO_ANSWER = 180

# Imports are most of an engine's start, so all its processes are forked from one that has done them.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]
)


class Failed(Exception):
    """A contender cannot be measured, for the reason given."""


@dataclass(frozen=True)
class Answer:
    """What came of some prompts. `settled` also counts the time until the engine had no transfer left."""

    seconds: float
    settled: float
    cached: list[int]
    tokens: list[int]
    logprobs: list[float]


class Engine:
    def __init__(self, arguments, variables, log):
        self._log = log
        self._pipe, theirs = _PROCESSES.Pipe()
        self._front = _PROCESSES.Process(target=_serve, args=(theirs, arguments, variables, log))
        self._front.start()
        theirs.close()
        self._family = [psutil.Process(self._front.pid)]

    def wait_until_ready(self):
        self._receive(SECONDS_TO_START)
        self._family += self._family[0].children(recursive=True)

    def ask(self, prompts, *, forget=False, logprobs=False):
        """Get each prompt's first token. With `forget`, vLLM's own prefix cache is emptied first."""
        with suppress(BrokenPipeError):
            self._pipe.send((prompts, forget, logprobs))
        return self._receive(SECONDS_TO_ANSWER)

    @contextmanager
    def turn(self):
        """Run only for this block: a vLLM worker spins for a second after its last step."""
        self._each(psutil.Process.resume)
        try:
            yield
        finally:
            self._each(psutil.Process.suspend)

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self._family += self._family[0].children(recursive=True)
        self._each(psutil.Process.resume)
        self._pipe.close()
        self._front.join(15)
        self._each(psutil.Process.kill)
        for process in self._family:  # where LMCache moves a worker's KV to, for its server to reach
            for segment in Path("/dev/shm").glob(f"lmcache_kv_{process.pid}_*"):
                segment.unlink(missing_ok=True)

    def _each(self, action):
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def _receive(self, seconds):
        if not self._pipe.poll(seconds):
            raise Failed(f"the engine did not answer in {seconds} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._front.join(5)
            raise Failed(f"the engine ended with status {self._front.exitcode}: {first_error(self._log)}") from None


def first_error(log):
    """The errors after the first only say that another process has gone."""
    text = re.sub(r".* WARNING .*\n", "", log.read_text(errors="replace")).strip()
    found = re.search(r"\b[\w.]*(Error|Exception|Unavailable)(: .*|$)", text, re.MULTILINE)
    return found[0] if found else "it printed no error"


def _serve(pipe, arguments, variables, log):
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from vllm import LLM, envs

    # This is vLLM's default on a GPU. On a CPU it insists on spawning, for thread binding that is turned off here.
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    # A new worker looks into every imported module, and dies on this one, which LMCache's scheduler side imports.
    os.register_at_fork(after_in_child=lambda: sys.modules.pop("llvmlite.binding.ffi", None))
    llm = LLM(**arguments)
    try:
        pipe.send(None)
        with suppress(EOFError):
            while True:
                pipe.send(_answer(llm, *pipe.recv()))
    finally:
        llm.llm_engine.engine_core.shutdown()


def _answer(llm, prompts, forget, logprobs):
    from vllm import SamplingParams

    if forget and not llm.reset_prefix_cache():
        raise RuntimeError("vLLM refused to empty its prefix cache")
    sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False, logprobs=0 if logprobs else None)
    inputs, core = [{"prompt_token_ids": prompt} for prompt in prompts], llm.llm_engine.engine_core
    began = time.perf_counter()
    results = llm.generate(inputs, sampling, use_tqdm=False)
    answered = time.perf_counter()
    # This returns once the scheduler is idle, which it is not while any connector holds blocks for a save.
    core.call_utility("pause_scheduler", "wait", False)
    settled = time.perf_counter()
    core.call_utility("resume_scheduler")
    outputs = [result.outputs[0] for result in results]
    return Answer(
        seconds=answered - began,
        settled=settled - began,
        cached=[result.num_cached_tokens for result in results],
        tokens=[output.token_ids[0] for output in outputs],
        logprobs=[output.cumulative_logprob for output in outputs if logprobs],
    )
