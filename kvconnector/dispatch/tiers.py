"""The steps that every operation takes on a tier, with what they need besides: adopted blocks and the catalog."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvconnector.backend.group_job import GroupJob, count_pending, count_unanswered
from kvconnector.backend.request import Verb
from kvconnector.dispatch import windows
from kvconnector.dispatch.adoption import Adoptions, Sampled
from kvconnector.dispatch.catalog import CatalogWriter
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.dispatch.span import Span


@dataclass(frozen=True)
class Tiers:
    """A connector's `backends`, fastest first."""

    backends: Sequence[GuardedBackend]
    catalogs: Mapping[GuardedBackend, CatalogWriter]
    adoptions: Adoptions = field(default_factory=Adoptions)

    def read(
        self,
        tier: GuardedBackend,
        verb: Verb,
        jobs: Sequence[GroupJob],
        sampled: Sampled | None,
        stops_early: bool = False,
    ) -> Operation[None]:
        """Look up or load from one backend, including the blocks that this model has adopted there."""
        is_last, failed = tier is self.backends[-1], count_unanswered(jobs) if sampled else 0
        yield from self.take(step := Step(tier, verb, jobs, not is_last, stops_early and is_last))
        if not (sampled and step.has_work()) or count_unanswered(jobs) > failed:
            return
        if (yield from self.adoptions.allows(tier, sampled, step.has_fallback)):
            # The chain's later blocks may be stored under the full digest again, and so on.
            views = [sampled.view(number, job) for number, job in enumerate(jobs)]
            for each in itertools.cycle((replace(step, jobs=views), step)):
                pending = count_pending(jobs)
                yield from self.take(each)
                if count_pending(jobs) == pending:
                    return

    def find_cut(self, tier: GuardedBackend, span: Span, jobs: Sequence[GroupJob]) -> Operation[None]:
        """Look up in one backend as much of `jobs` as it takes to tell their last cut."""
        if tier is self.backends[-1] and tier.backend_class._is_packed and any(job.window_blocks for job in jobs):
            yield from windows.look_up(tier, span, jobs)
        else:
            yield from self.read(tier, "lookup", jobs, span.sampled, stops_early=True)

    def take(self, step: Step) -> Operation[None]:
        """Take `step`, and add to the tier's catalog each scope for which it loaded or saved a block."""
        catalog = None if step.verb == "lookup" else self.catalogs.get(step.tier)
        due = [(job, job.done()) for job in step.jobs if catalog.is_due(job.scope)] if catalog else ()
        yield step
        for job, done_before in due:
            if catalog and job.done() != done_before:
                catalog.add(job.scope)
