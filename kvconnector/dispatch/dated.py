"""Applies KVC_MAX_AGE to a backend that records no times, by storing a date beside each block as a tiny block.

A block without a date is a miss, so the store may evict either without the other.
"""

from collections.abc import Callable

import numpy as np

from kvconnector.backend import dates, places
from kvconnector.backend.group_job import Dates
from kvconnector.backend.places import Places
from kvconnector.backend.request import Request, Status, Verb
from kvconnector.base import clock
from kvconnector.memory.kernel import Int64s
from kvconnector.memory.mover import Mover


class Dated:
    """Serves requests through `call`, which passes one to the backend. `mover` copies the dates.

    A backend that cannot remove may be unable to replace a date. There each period of `max_age` has dates of its own.
    """

    def __init__(self, call: Callable[[Request], None], max_age: float, can_remove: bool, mover: Mover) -> None:
        self._call, self._max_age, self._mover = call, max_age, mover
        self._period = None if can_remove else int(max_age * clock.SECOND)

    def __call__(self, request: Request) -> None:
        if request._verb == "lookup":
            self._look_up(request)
        elif request._verb == "load":
            self._load(request)
        elif request._verb == "save":
            self._save(request)
        else:
            self._call(request)

    def _look_up(self, request: Request) -> None:
        found = request._job.only(request._allowed)
        found.is_exact = request._job.is_exact
        self._call(request._narrowed(request._allowed, found))
        live = self._read(request, found.done())[0]
        for tier, stored in found.tiers.items():
            request.report(places.listed(stored & live), Status.OK, tier)

    def _load(self, request: Request) -> None:
        live, born, _ = self._read(request, request._allowed)
        if request.layout.window is None and (gap := request._allowed & ~live):
            live &= places.between(0, places.first(gap))
        if live:
            request._note_born(listed := places.listed(live), born[listed])
            self._call(request._narrowed(live))

    def _save(self, request: Request) -> None:
        """Write the dates first, so that a block is never reported as stored while others would miss it."""
        live, born, present = self._read(request, request._allowed)
        lacking = places.listed(request._allowed & ~live)
        born[lacking] = request._born(lacking)
        if self._period is None:
            self._move(request, "remove", present & ~live, born, None)
        fresh = places.of_mask(born >= clock.oldest(self._max_age)) & ~live
        for period in self._periods():
            here = fresh & places.of_mask(born // self._period == period) if self._period else fresh
            live |= self._move(request, "save", here, born, period)
        request.report(places.listed(fresh & ~live), Status.FULL)
        if live:
            self._call(request._narrowed(live))

    def _read(self, request: Request, wanted: Places) -> tuple[Places, Int64s, Places]:
        """Return those of `wanted` that have not expired, the time at each place, and the places that have a date."""
        born, live, present = np.full(len(request.keys), clock.UNKNOWN), 0, 0
        for period in self._periods():
            present |= self._move(request, "load", wanted & ~live, born, period)
            live = places.of_mask(born >= clock.oldest(self._max_age))
        return live, born, present

    def _periods(self) -> list[int | None]:
        """Return the periods in which a block that has not expired may have been computed."""
        return [None] if self._period is None else [now := clock.now() // self._period, now - 1]

    def _move(self, request: Request, verb: Verb, wanted: Places, born: Int64s, period: int | None) -> Places:
        """Save the dates at `wanted` from `born`, load them into it, or remove them. Returns where that worked."""
        if not wanted:
            return 0
        listed = np.array(places.listed(wanted))
        job, times = dates.job(request.namespace, [request.keys[place] for place in listed.tolist()], period)
        times[:], job.dates = born[listed], Dates(request._began)
        is_transient = request.transient or request._verb == "lookup"
        self._call(Request(verb, job, request._gate, self._mover, request._tier, is_transient))
        done = places.as_mask(job.done(), len(listed))
        born[listed[done]] = times[done]
        return places.of(listed[done])
