"""Logs the one line at `connect` that says where blocks go, and under which namespace and identity."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from kvconnector.diagnose import scope_names
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.scope import Scope
from kvconnector.telemetry import engine_log
from kvconnector.telemetry.logs import logger, printable

_in_progress: ContextVar["StartUpLine | None"] = ContextVar("start_up_line", default=None)


class StartUpLine:
    """One `connect`'s line. That of a connector which a backend opens for itself becomes part of the outer one."""

    def __init__(self) -> None:
        self._outer = _in_progress.get()
        self._inner: list[str] = []

    @contextmanager
    def connecting(self) -> Iterator[None]:
        token = _in_progress.set(self)
        try:
            with engine_log.starting_up():
                yield
        finally:
            _in_progress.reset(token)

    def log(
        self, backends: Sequence[GuardedBackend], namespace: str, model: ModelIdentity, scopes: Sequence[Scope]
    ) -> None:
        """`scopes` are those of this process's caches, or none while the model's digest is unknown."""
        tiers = ", then ".join(backend.describe() for backend in backends)
        if self._outer:
            self._outer._inner.append(tiers)
        elif logger.isEnabledFor(logging.INFO):
            ids = ", ".join(map(scope_names.id_of, scopes)) or "to follow once the weights' digest is computed"
            text = f"storing KV in {', through '.join([tiers, *self._inner])}; namespace {namespace!r}"
            text += f"; model {model.name!r}" * bool(model.name)
            # An engine's ranks have an identity each, and their backends may describe themselves differently.
            topic = f"start-up {namespace} {model.name} {[backend.name for backend in backends]}"
            logger.info("%s", printable(f"{text}; identity {ids}"), extra={"topic": topic})
