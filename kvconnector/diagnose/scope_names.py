"""The names by which the commands show a scope, and by which a user picks one out."""

import os
from typing import Any

from kvconnector.diagnose import differences, engines
from kvconnector.keys.scope import Scope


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
