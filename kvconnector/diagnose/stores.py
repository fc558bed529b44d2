"""The stores that a command works on, and the names by which people pick out what is in them."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from kvconnector.cli import terminal
from kvconnector.diagnose import differences, engines
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.scope import Scope
from kvconnector.local import inventory
from kvconnector.local.inventory import Inventory
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings
from kvconnector.telemetry.metrics import Metrics


def remote_names(settings: Settings) -> list[str]:
    """Return the chosen backends that can only be asked about keys."""
    return [name for name in settings.backend.split(",") if name != "local"]


def has_local(settings: Settings) -> bool:
    return "local" in settings.backend.split(",")


def local_tiers(settings: Settings, remedy: str) -> list[Inventory]:
    """Return the embedded store's tiers, without which the command has nothing to go by."""
    if not has_local(settings):
        raise ValueError(f"{_cannot_list(settings)}: {remedy}, or set KVC_BACKEND=local for this machine's own store")
    return inventory.existing(settings)


def say_not_covered(settings: Settings) -> None:
    if remote_names(settings):
        terminal.say(f"This covers the local backend only: {_cannot_list(settings)}.")


def _cannot_list(settings: Settings) -> str:
    return f"the {' or '.join(remote_names(settings))} backend cannot list what it holds"


@contextmanager
def opened(name: str, settings: Settings) -> Iterator[GuardedBackend]:
    """Open one backend as a scheduler would, giving it no memory. Raises `ConfigError` or `BackendUnavailable`."""
    with (
        closing(Mover(1, None)) as mover,
        closing(GuardedBackend(name, settings, mover, Metrics(), lookup_only=True)) as tier,
    ):
        tier.open()
        yield tier


def as_stored(settings: Settings) -> Settings:
    """Give the embedded store the sizes that it has, since a backend may keep its blocks there."""
    with suppress(OSError, ValueError):
        if sizes := {f"{tier.tier}_size": tier.capacity() for tier in inventory.existing(settings)}:
            return settings.model_copy(update={"dram_size": 0, "disk_size": 0} | sizes)
    return settings


def id_of(scope: Scope) -> str:
    return scope.digest[:6].hex()


def model_of(scope: Scope) -> str:
    return scope.model.name or scope.model.weights


def is_called(scope: Scope, name: str) -> bool:
    """Say whether `name` is a scope's id, its model's name, or another way to write that model's folder."""
    own = scope.model.name
    if name in (id_of(scope), model_of(scope)) or (own and own.rstrip("/") == name.rstrip("/")):
        return True
    try:
        return os.path.isabs(own) and os.path.realpath(own) == os.path.realpath(os.path.expanduser(name))
    except ValueError:  # not a path
        return False


def order(scope: Scope) -> tuple[str, ...]:
    return scope.namespace, model_of(scope), scope.layout.group, scope.layout.shard, id_of(scope)


def identity(scope: Scope) -> dict[str, Any]:
    """Describe a scope for JSON."""
    layout = scope.layout
    return {
        "id": id_of(scope),
        "namespace": scope.namespace,
        "model": model_of(scope),
        "engine": engines.engine_of(scope),
        "dtype": differences.dtype_of(layout),
        "block_size": layout.block_size,
        "shard": layout.shard,
        "group": layout.group,
    }


def form_of(scope: Scope) -> str:
    """Describe a scope's layout for people."""
    layout = scope.layout
    window = f"window of {layout.window:,}" if layout.window else None
    parts = engines.engine_of(scope), differences.dtype_of(layout), f"blocks of {layout.block_size}", layout.shard
    return ", ".join(filter(None, (*parts, layout.group[:20], window)))
