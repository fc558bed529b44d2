"""Injects faults into a working backend's copies, when it has already taken its buffers and reservations."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from kvconnector.backend import Backend, Request
from kvconnector.dispatch import catalog
from kvconnector.memory.kernel import bytes_at
from kvconnector.testing.client import PATIENCE

Copy = Callable[[], Any]
Fault = Callable[[Copy, Sequence[int], Sequence[int]], Any]
"""Runs in place of `gather` or `scatter`, and is given the real copy, its places and its addresses."""


class InjectedError(RuntimeError):
    """Not a `ConnectionError`, which the core would hide by trying again."""


@contextmanager
def injected(backend: Backend, verb: Literal["load", "save"], fault: Fault) -> Iterator[None]:
    """Pass the copies of the next load or save through `fault`. On leaving, wait for the backend to return."""
    method, name = getattr(backend, verb), "scatter" if verb == "load" else "gather"
    called, returned = threading.Event(), threading.Event()

    def faulty(request: Request) -> None:
        if request._job.scope.model is catalog.MODEL:  # the core's own call, in the background
            method(request)
            return
        delattr(backend, verb)
        called.set()
        copy = getattr(request, name)

        def faulty_copy(places: Sequence[int], addresses: Sequence[int], *checksums: Any) -> Any:
            return fault(lambda: copy(places, addresses, *checksums), places, addresses)

        setattr(request, name, faulty_copy)
        try:
            method(request)
        finally:
            returned.set()

    setattr(backend, verb, faulty)
    try:
        yield
    finally:
        vars(backend).pop(verb, None)
    assert called.is_set(), f"the {verb} never reached the backend"
    assert returned.wait(PATIENCE), f"the backend never returned from a {verb} that met a fault"


def error(copy: Copy, places: Sequence[int], addresses: Sequence[int]) -> Any:
    """Fail before anything is copied."""
    raise InjectedError("injected by the conformance suite")


def flipped_bit(place: int) -> Fault:
    """Damage one block of a save after its checksum was taken, as bad memory or a bad link would."""

    def fault(copy: Copy, places: Sequence[int], addresses: Sequence[int]) -> Any:
        checksums = copy()
        if place in places:
            bytes_at(int(addresses[list(places).index(place)]), 1)[0] ^= 1
        return checksums

    return fault


class Hang:
    """Blocks a load just before its copy, or a save just after it, until `release` is called."""

    def __init__(self, verb: Literal["load", "save"]) -> None:
        self._verb = verb
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self, copy: Copy, places: Sequence[int], addresses: Sequence[int]) -> Any:
        checksums = copy() if self._verb == "save" else None
        self._reached.set()
        self._released.wait(10 * PATIENCE)
        return copy() if checksums is None else checksums

    def wait_until_reached(self) -> None:
        assert self._reached.wait(PATIENCE), f"the {self._verb} never copied anything"

    def release(self) -> None:
        self._released.set()
