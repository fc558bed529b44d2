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

    @property
    def is_final(self) -> bool:
        """Whether the worker will send no further version of this shard."""
        return self.model is not None or self.problem is not None


@dataclass(frozen=True)
class Job:
    """A load or a save of `prefix` from block `start` on, with all that a worker needs to know about the request.

    A job is identified by `number`, since a request keeps its id through preemption and can have many jobs. `tables`
    has one block table for each cache group.
    """

    number: int
    request_id: str
    prefix: kvc.Prefix
    start: int
    tables: tuple[list[int | None], ...]
    adapter: Adapter | None
    audit: bool = False
    """Whether this saves blocks that are stored already, which are first to be compared with the stored ones."""


@dataclass(frozen=True)
class Step(KVConnectorMetadata):
    """What the scheduler asks of the workers in one engine step."""

    loads: list[Job]
    saves: list[Job]
    awaited: set[str]
    """The requests whose saves, from this step and earlier ones, must end before the step does."""
    model: kvc.ModelIdentity | None
    """The new model identity after a weight update, which applies to these jobs and all later ones."""
    idle: bool
    """Whether the engine has nothing to compute until the store answers."""

    @property
    def postpones_metrics(self) -> bool:
        """Whether this step only loads a hit. Gathering metrics would add to its TTFT, so that waits for the next."""
        return self.idle and bool(self.loads)


@dataclass(frozen=True)
class Outcome:
    """How one job ended on one worker: how many blocks it moved in each tier, or None if the worker has no cache."""

    job: int
    by_tier: dict[str, int] | None


@dataclass(frozen=True)
class Report(KVConnectorWorkerMetadata):
    """What a worker tells the scheduler after a step. Each job is reported once, and the shard in the first report."""

    outcomes: list[Outcome] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    def aggregate(self, other: Report) -> Report:
        return Report(self.outcomes + other.outcomes, self.shards + other.shards)
