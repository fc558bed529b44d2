"""Names and describes scopes for the commands' output, and matches the names that a user types."""

import os
from typing import Any

from kvconnector.diagnose import differences, engines
from kvconnector.keys.layout import NO_KEY
from kvconnector.keys.scope import Scope


def id_of(scope: Scope) -> str:
    """Return the short id that the commands print for `scope`."""
    return scope._short_id


def model_of(scope: Scope) -> str:
    """Return the name of the scope's model, or its weights' digest if it has no name."""
    return scope.model.name or scope.model.weights


def is_called(scope: Scope, name: str) -> bool:
    """Return whether `name` is the scope's id, its model's name, or another path to that model's folder."""
    own = scope.model.name
    if name in (id_of(scope), model_of(scope)) or (own and own.rstrip("/") == name.rstrip("/")):
        return True
    try:
        return os.path.isabs(own) and os.path.realpath(own) == os.path.realpath(os.path.expanduser(name))
    except ValueError:  # not a path
        return False


def order(scope: Scope) -> tuple[str, ...]:
    """Return the key by which the commands sort scopes."""
    return scope.namespace, model_of(scope), scope.layout.group, scope.layout.shard, id_of(scope)


def identity(scope: Scope) -> dict[str, Any]:
    """Return the fields that describe `scope` in a command's JSON output."""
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
        **({"encryption_key": layout._key_id} if layout._key_id else {}),
    }


def form_of(scope: Scope) -> str:
    """Return the scope's engine and layout as one line of text."""
    layout = scope.layout
    window = f"window of {layout.window:,}" if layout.window else None
    key = layout._key_id and ("not encrypted" if layout._key_id == NO_KEY else f"encrypted with key {layout._key_id}")
    parts = engines.engine_of(scope), differences.dtype_of(layout), f"blocks of {layout.block_size}", layout.shard
    return ", ".join(filter(None, (*parts, layout.group[:20], window, key)))
