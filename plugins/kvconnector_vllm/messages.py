"""What the scheduler and the workers tell each other."""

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
    """What one worker holds, which the scheduler cannot work out.

    While the weights' digest is being computed, `model` is None. The worker then sends its shard again, with the model
    or with the `problem` that keeps it from having one.
    """

    worker: str
    host: str
    model: kvc.ModelIdentity | None
    layouts: tuple[kvc.Layout, ...]
    problem: str | None = None

    @property
    def is_final(self) -> bool:
        return self.model is not None or self.problem is not None


@dataclass(frozen=True)
class Job:
    """A load or a save of `prefix` from block `start` on. It is all that a worker needs to know of the request.

    Jobs go by `number`, as a request keeps its id through preemption. `tables` has one block table for each group.
    """

    number: int
    request_id: str
    prefix: kvc.Prefix
    start: int
    tables: tuple[list[int | None], ...]
    adapter: Adapter | None
    audit: bool = False
    """A save of blocks that were stored already, to be compared with the stored ones first."""


@dataclass(frozen=True)
class Step(KVConnectorMetadata):
    """The orders for one engine step."""

    loads: list[Job]
    saves: list[Job]
    awaited: set[str]
    """The requests whose saves, from this step and earlier ones, must end before the step does."""
    model: kvc.ModelIdentity | None
    """New weights, for these jobs and all later ones."""
    idle: bool
    """The engine has nothing to compute until the store answers."""

    @property
    def is_hurried(self) -> bool:
        """Whether the step only stands between a hit and its first token, so that metrics wait for the next."""
        return self.idle and bool(self.loads)


@dataclass(frozen=True)
class Outcome:
    """How one job ended on one worker: the blocks it moved by tier, or None where the worker holds no cache."""

    job: int
    by_tier: dict[str, int] | None


@dataclass(frozen=True)
class Report(KVConnectorWorkerMetadata):
    """The news from one step. A worker tells of each job once, and of its shard in its first report."""

    outcomes: list[Outcome] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    def aggregate(self, other: Report) -> Report:
        return Report(self.outcomes + other.outcomes, self.shards + other.shards)
