"""Looks up cache groups with a window in a slow store, where asking for all their blocks would take many requests."""

from collections.abc import Sequence
from dataclasses import replace

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.dispatch import cuts
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.dispatch.span import Span

_GROWTH = 4


def look_up(tier: GuardedBackend, span: Span, jobs: Sequence[GroupJob]) -> Operation[None]:
    """Ask for enough of `jobs` to tell the last cut, given that no later tier has more.

    The groups without a window bound the cut. One job with a window is then searched backwards from that bound, and the
    others are asked only for what its last cut needs, unless one of them lacks that.
    """
    full = [job for job in jobs if not job.window_blocks]
    lead, *others = (job for job in jobs if job.window_blocks)
    yield Step(tier, "lookup", full, stops_early=True)
    bound = span.restorable(full)
    asked = end = bound // lead.ratio
    first = max(lead.start, lead.first_needed(end))
    while True:
        yield _step(tier, {lead: places.between(first, asked)})
        asked, cut = first, span.restorable([*full, lead])
        if asked <= lead.start or lead.failures or (cut > span.start and lead.first_needed(cut // lead.ratio) >= asked):
            break
        first = max(lead.start, end - _GROWTH * max(1, end - asked))
    if cut > span.start:
        yield _step(tier, {job: cuts.needed_at(job, cut) for job in others})
        if span.restorable(jobs) < cut:
            yield _step(tier, {job: places.between(0, cut // job.ratio) for job in (lead, *others)})


def _step(tier: GuardedBackend, asked: dict[GroupJob, Places]) -> Step:
    """Return a lookup of some places of each job. The jobs made for it share their results with those."""
    return Step(tier, "lookup", [replace(job, wanted=job.wanted & some) for job, some in asked.items()])
