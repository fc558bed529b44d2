"""Scope: the namespace, model and layout that a stored key is bound to."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kvconnector import encoding
from kvconnector.identity import ModelIdentity
from kvconnector.layout import Layout


@dataclass(frozen=True)
class Scope:
    """Blocks are shared only within one scope."""

    namespace: str
    model: ModelIdentity
    weights_version: str | None
    layout: Layout

    @cached_property
    def digest(self) -> bytes:
        """32 bytes that stand for the whole scope."""
        return encoding.digest(
            "scope",
            namespace=self.namespace,
            weights=self.model.weights,
            config=self.model.config,
            version=self.weights_version,
            layout=self.layout.to_json(),
        )

    @cached_property
    def description(self) -> str:
        """The scope as JSON, for a store to keep beside its blocks."""
        model = {"name": self.model.name, "weights": self.model.weights, "config": self.model.config}
        return encoding.canonical_json(
            {"namespace": self.namespace, **model, "version": self.weights_version, "layout": self.layout.to_json()}
        )

    def stored_keys(self, prefix_keys: Iterable[bytes]) -> list[bytes]:
        """Bind the keys of a `Prefix` to this scope."""
        before = encoding.field("scope", self.digest) + encoding.header("block", b"b", 32)
        return [hashlib.sha256(before + key).digest() for key in prefix_keys]
