"""Says which blocks a `clear` is to erase."""

from collections.abc import Callable
from dataclasses import dataclass

from kvconnector.keys.scope import Scope


@dataclass(frozen=True)
class Erasure:
    """The blocks of `namespace`: all, or only those of one salt, or of the scopes of one model, or both."""

    namespace: str
    salt_digest: bytes | None = None
    is_model: Callable[[Scope], bool] | None = None

    def covers(self, scope: Scope | None) -> bool:
        """Say whether any blocks of `scope` may be meant. None stands for an unknown scope of the namespace."""
        if scope is None:
            return not self.is_model
        return scope.namespace == self.namespace and (not self.is_model or self.is_model(scope))
