"""Defines the messages that the scheduler side and the worker side send each other through vLLM."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import kvconnector as kvc
from kvconnector_vllm.common.adapters import Adapter

PARTIAL = "partial:"
"""Begins a worker's checksum that leaves out some of the weights."""


@dataclass(frozen=True)
class Shard(KVConnectorHandshakeMetadata):
    """A worker's model identity and cache layouts, which the scheduler needs for lookups and cannot compute itself.

    While the weights' digest is being computed, `model` is None. The worker later sends its shard again, with either
    the model or the `problem` that kept it from being identified.
    """

    worker: str
    host: str
    model: kvc.ModelIdentity | None
    layouts: tuple[kvc.Layout, ...]
    problem: str | None = None
    checksum: str | None = None
    """Of the weights in the worker's memory at its start, if they can be read."""

    @property
    def is_final(self) -> bool:
        """Whether the worker will send no further version of this shard."""
        return self.model is not None or self.problem is not None


@dataclass(frozen=True)
class Job:
    """A load or a save of blocks `start` to `end` of a request's prefix, which the workers keep under `serial`.

    A job is identified by `number`, since a request keeps its id through preemption and can have many jobs. `tables`
    has each stored cache group's block ids from `start` on.
    """

    number: int
    request_id: str
    serial: int
    start: int
    end: int
    tables: tuple[list[int | None], ...]
    adapter: Adapter | None
    audit: bool = False
    """Whether this saves blocks that are stored already, which are first to be compared with the stored ones."""
    awaited: bool = False
    """Whether this saves blocks that a decode instance waits for."""
    is_in_dram: bool = False
    """Whether this loads blocks that were all found in this machine's DRAM."""


@dataclass(frozen=True)
class Step(KVConnectorMetadata):
    """What the scheduler asks of the workers in one engine step."""

    loads: list[Job]
    saves: list[Job]
    tails: dict[int, tuple[int, kvc.Prefix]]
    """By serial, how many blocks of a request's prefix the workers have, and the further ones that the jobs need."""
    ended: list[int]
    """The serials of the requests that have no job after this step."""
    awaited: set[str]
    """The requests whose saves, from this step and earlier ones, must end before the step does."""
    model: kvc.ModelIdentity | None
    """The model identity after a reset or a weight update, which applies to these jobs and all later ones."""
    check: int | None
    """If set, each worker is to report a checksum of its weights under this number."""
    idle: bool
    """Whether the engine has nothing to compute until the store answers."""
    flushes_metrics: bool
    """Whether the engine may soon stop taking steps, so that the metrics cannot wait for their next second."""


@dataclass(frozen=True)
class Outcome:
    """How one job ended on one worker: how many blocks it moved in each tier, or None if the worker has no cache."""

    job: int
    by_tier: dict[str, int] | None
    seconds: float | None = None
    """How long a load took, unless it stopped early for a reason that says nothing about speed."""
    lacking: int = 0
    """How many blocks at the job's end this worker should have moved, and did not."""


@dataclass(frozen=True)
class Report(KVConnectorWorkerMetadata):
    """What a worker tells the scheduler after a step. Each job is reported once, and the shard in the first report."""

    outcomes: list[Outcome] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    checksums: list[tuple[int, str | None]] = field(default_factory=list)

    def aggregate(self, other: Report) -> Report:
        return Report(self.outcomes + other.outcomes, self.shards + other.shards, self.checksums + other.checksums)
