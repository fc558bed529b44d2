"""Runs the scheduler's jobs in a vLLM worker, and reports the end of each exactly once."""

from __future__ import annotations

import secrets
import socket
import sys
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.common.adapters import AdapterFiles, LoadedAdapters
from kvconnector_vllm.common.extra_config import UNTRACED
from kvconnector_vllm.common.groups import Groups, steps_with_others
from kvconnector_vllm.common.metrics import EventBuffer, Stats
from kvconnector_vllm.messages import Job, Outcome, Report, Shard, Step
from kvconnector_vllm.worker import checkpoints
from kvconnector_vllm.worker.caches import Held, addresses, held_shards
from kvconnector_vllm.worker.model_identity import served_model
from kvconnector_vllm.worker.weight_checksum import checksum

logger = init_logger("vllm.kvconnector")

# How long an idle step waits for a load. A longer load costs another empty step, and a new request may be delayed by
# this much.
_IDLE_SECONDS = 0.02
_IDLE_YIELD_SECONDS = 0.0005
# A step waits this long for its own loads from DRAM, up to this many bytes, so that it can report them and spare their
# requests a step. A GPU is meanwhile busy with the step's forward pass.
_SHORT_LOAD_SECONDS = 0.02
_SHORT_LOAD_BYTES = 64 << 20
_CLOSE_SECONDS = 3.0  # vLLM kills an engine whose workers and scheduler together take over 5 s to shut down
_NOTHING = kvc.Transfer(0, 0, {}, "unavailable")


@dataclass
class _Task:
    """A job with its prefix, and the times at which its transfer began and ended."""

    job: Job
    prefix: kvc.Prefix
    began: float = 0.0
    ended: float | None = None

    def note_end(self, _: object) -> None:
        self.ended = time.monotonic()

    @property
    def seconds(self) -> float:
        # A future is done a moment before its callbacks run.
        return (self.ended or time.monotonic()) - self.began


class WorkerSide:
    """The connector's work in one vLLM worker.

    vLLM calls every method on the worker's own thread, so a transfer is ordered after the GPU work queued there. A step
    is `begin`, the forward pass, `finish_computing` and `results`.
    """

    def __init__(self, config: Any, cache_config: Any, overrides: Mapping[str, Any]) -> None:
        self._config, self._cache_config, self._overrides = config, cache_config, overrides
        self._groups = Groups.of(config, cache_config)
        self._model = served_model(config, overrides)
        self._adapters = LoadedAdapters(AdapterFiles(config.lora_config, overrides))
        self._stop_watching = self._adapters.watch() if config.lora_config else None
        self._events = EventBuffer(str(config.parallel_config.rank))
        self._models = [each for each in (checkpoints.running_model(), checkpoints.running_draft()) if each is not None]
        self._first_checksum = self._checksum()
        self._may_save, self._may_wait = True, not steps_with_others(config)
        self._held: list[Held] = []
        self._tensors: Mapping[str, Any] = {}
        self._addresses: list[int] = []
        self._has_moved: bool | None = None
        self._name, self._must_resend_shard = secrets.token_hex(8), False
        self._store: kvc.Connector | None = None
        self._writer: kvc.Connector | None = None  # over the shards that this worker saves
        self._prefixes: dict[int, kvc.Prefix] = {}  # by the request's serial
        self._short_loads: list[Future[kvc.Transfer]] = []
        self._due_saves: list[_Task] = []
        self._loads: dict[Future[kvc.Transfer], _Task] = {}
        self._saves: dict[Future[kvc.Transfer], _Task] = {}
        self._awaited: set[str] = set()
        self._idle = self._flushes_metrics = self._is_in_step = False
        self._error_before_step: BaseException | None = None
        self._report = Report()
        self._bad_blocks: set[int] = set()

    @property
    def shard(self) -> Shard:
        model, problem = None, None
        try:
            model = self._model if self._model.wait(0) else None
        except kvc.ConfigError as error:
            problem = str(error)
        layouts = tuple(held.cache.layout for held in self._held)
        return Shard(self._name, socket.gethostname(), model, layouts, problem, self._first_checksum)

    def register(self, tensors: Mapping[str, Any]) -> None:
        """Open a connector over the engine's KV `tensors`, which are given by layer name."""
        shared_size = Settings.load(**self._overrides).shared_tp_size
        self._held = held_shards(self._config, self._cache_config, tensors, self._models, shared_size)
        self._tensors, self._addresses = tensors, addresses(self._config, tensors)
        self._has_moved = None
        if caches := [held.cache for held in self._held]:  # a pipeline stage may have no layer with a cache
            parallel, device = self._config.parallel_config, next(iter(tensors.values())).device
            rank = parallel.rank % parallel.local_world_size if device.index is None else device.index
            self._store = kvc.connect(self._model, caches, **{"rank": rank, **self._overrides, **UNTRACED})
            written = [held.cache for held in self._held if not held.is_replica]
            self._writer = self._store.with_cache(written) if written else None
        self._send_shard()

    def begin(self, step: Step) -> None:
        """Start the loads of a step that is about to run, so that they need not wait for it, and queue its saves."""
        if self._is_in_step:
            # The previous step never finished. vLLM's prefix cache now holds blocks that were never written, and any
            # later request may build on them.
            self._may_save = False
            logger.warning_once(
                "A forward pass was cut short, so this worker saves no more KV to kvconnector: restart vLLM."
            )
        # Start any saves left from the previous step: with a draft model, vLLM calls `wait_for_save` only on the last
        # pipeline stage.
        self._start_saves()
        self._is_in_step, self._error_before_step = True, sys.exc_info()[1]
        self._has_moved = self._has_moved or None
        if step.model is not None:
            self._model = step.model
            self._adapters.forget_replaced()
            for connector in filter(None, (self._store, self._writer)):
                connector.switch_model(step.model)
        if step.check is not None:
            self._report.checksums.append((step.check, self._checksum()))
        # Every worker gets every step in order, so it has each prefix up to where the tail begins.
        for serial, (known, tail) in step.tails.items():
            self._prefixes[serial] = self._prefixes[serial] + tail if known else tail
        self._start_loads(map(self._task, step.loads))
        self._due_saves.extend(map(self._task, step.saves))
        for serial in step.ended:
            del self._prefixes[serial]
        self._awaited, self._idle, self._flushes_metrics = step.awaited, step.idle, step.flushes_metrics

    def finish_computing(self) -> None:
        """Start the step's saves, now that all the GPU work that writes their blocks has been queued."""
        if self._is_failing():
            return
        self._start_saves()
        if self._awaited:
            wait([future for future, task in self._saves.items() if task.job.request_id in self._awaited])

    def results(self) -> KVConnectorTransferResults:
        """Return the loads that have ended, and add every ended job to the next report."""
        results = KVConnectorTransferResults()
        if self._is_failing():  # this step's output will be thrown away
            return results
        self._is_in_step = False
        if self._may_wait and self._short_loads:
            wait(self._short_loads, _SHORT_LOAD_SECONDS)
        elif self._may_wait and self._idle and not self._report.checksums:
            self._yield_to_transfers()
        if self._must_resend_shard and self.shard.is_final:
            self._send_shard()
        for future in [future for future in self._loads if future.done()]:
            self._end_load(self._loads.pop(future), future.result(), results)
        for future in [future for future in self._saves if future.done()]:
            task = self._saves.pop(future)
            self._time("save", task)
            job, saved = task.job, future.result()
            self._report.outcomes.append(Outcome(job.number, saved.by_tier, None, job.end - job.start - saved.blocks))
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_report(self) -> Report | None:
        if not (self._report.outcomes or self._report.shards or self._report.checksums):
            return None
        report, self._report = self._report, Report()
        return report

    def end_step(self) -> Stats | None:
        """Return the metrics if they are due."""
        return self._events.take(self._store, at_once=self._flushes_metrics)

    def settle(self) -> None:
        """Wait until no transfer uses the engine's memory. Each job's deadline limits that wait."""
        self._saves.update((_ended(_NOTHING), task) for task in self._due_saves)
        self._due_saves.clear()
        wait([*self._loads, *self._saves])

    def close(self) -> None:
        if self._stop_watching:
            self._stop_watching()
        if self._store:
            self._store.close(timeout=_CLOSE_SECONDS)

    def _checksum(self) -> str | None:
        return checksum(self._models, is_partial=steps_with_others(self._config))  # other engines hold some experts

    def _task(self, job: Job) -> _Task:
        return _Task(job, self._prefixes[job.serial].head(job.end))

    def _send_shard(self) -> None:
        self._report.shards.append(shard := self.shard)
        self._must_resend_shard = not shard.is_final

    def _is_in_place(self) -> bool:
        """Return whether vLLM still computes in the memory that it registered. This checks at most once a step."""
        if self._has_moved is None:
            self._has_moved = addresses(self._config, self._tensors) != self._addresses
            if self._has_moved:
                logger.error("vLLM's KV cache has moved since it was registered, so kvconnector leaves it alone.")
        return not self._has_moved

    def _is_failing(self) -> bool:
        """Return whether the forward pass has raised. One model runner still ends the step, in a `finally`."""
        return sys.exc_info()[1] not in (None, self._error_before_step)

    def _start_loads(self, tasks: Iterable[_Task]) -> None:
        self._short_loads, room = [], _SHORT_LOAD_BYTES
        for task in tasks:
            self._loads[future := self._start("load", task)] = task
            if task.job.is_in_dram and (size := self._bytes(task.job)) <= room:
                self._short_loads.append(future)
                room -= size

    def _bytes(self, job: Job) -> int:
        tables = ((job.tables[held.group], held.cache.layout.block_bytes) for held in self._held)
        return sum((len(table) - table.count(None)) * size for table, size in tables)

    def _start_saves(self) -> None:
        while self._due_saves:
            task = self._due_saves.pop(0)
            self._saves[self._start("save", task) if self._may_save else _ended(_NOTHING)] = task

    def _start(self, verb: str, task: _Task) -> Future[kvc.Transfer]:
        job, size = task.job, self._groups.block_size
        if (connector := self._store if verb == "load" else self._writer) is None:
            return _ended(kvc.Transfer(job.end - job.start, (job.end - job.start) * size, {}, None))
        if job.adapter and self._adapters.contradicts(job.adapter):
            logger.warning_once(
                "A LoRA adapter's files changed after it was loaded, so kvconnector leaves it out: load it again."
            )
            return _ended(_NOTHING)
        if job.adapter and verb == "load" and not self._adapters.will_compute_with(job.adapter):
            return _ended(_NOTHING)
        if not self._is_in_place():
            return _ended(_NOTHING)
        skipped = [job.start * size // group.block_size for group in self._groups.members]
        groups = (held.group for held in self._held if verb == "load" or not held.is_replica)
        tables = [[None] * skipped[group] + job.tables[group] for group in groups]
        began = time.monotonic()
        try:
            if verb == "load":
                future = connector.load_async(task.prefix, tables, job.start)
            else:
                future = connector.save_async(task.prefix, tables, job.start, audit=job.audit, awaited=job.awaited)
        except ValueError as error:
            logger.warning_once("kvconnector could not start a %s, which is a bug to report: %s", verb, str(error))
            return _ended(_NOTHING)
        task.began = began
        future.add_done_callback(task.note_end)
        return future

    def _time(self, verb: str, task: _Task) -> float:
        """Count and return how long a task that has ended took. That is 0 if the store was never called."""
        seconds = task.seconds if task.began else 0.0
        self._events.add("call_seconds", seconds, verb)
        return seconds

    def _end_load(self, task: _Task, loaded: kvc.Transfer, results: KVConnectorTransferResults) -> None:
        job, seconds, shows_speed = task.job, self._time("load", task), loaded.reason in (None, "timeout")
        results.finished_recving.add(job.request_id)
        if job.start + loaded.blocks < job.end:
            if self._groups.resumes_anywhere:
                loaded = loaded.head(max(0, task.prefix.reusable(job.start + loaded.blocks) - job.start))
                self._bad_blocks.update(block for block in job.tables[0][loaded.blocks :] if block)
            else:
                loaded = _NOTHING
                results.failed_recving.add(job.request_id)
        by_tier, lacking = loaded.by_tier if self._store else None, job.end - job.start - loaded.blocks
        self._report.outcomes.append(Outcome(job.number, by_tier, seconds if shows_speed else None, lacking))

    def _yield_to_transfers(self) -> None:
        """Pause briefly. An idle engine steps in a busy loop, which would keep the GIL from the transfer threads."""
        if pending := self._loads or self._saves:
            wait(pending, _IDLE_SECONDS if self._loads else _IDLE_YIELD_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(_IDLE_SECONDS if self._must_resend_shard else _IDLE_YIELD_SECONDS)


def _ended(transfer: kvc.Transfer) -> Future[kvc.Transfer]:
    future: Future[kvc.Transfer] = Future()
    future.set_result(transfer)
    return future
