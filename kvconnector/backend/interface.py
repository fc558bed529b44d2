"""The contract between the core and a storage backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from kvconnector.backend.request import Request
from kvconnector.keys.digest_pairs import Pair
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import Warnings


class Backend(ABC):
    """A store of blocks, named by an entry point in the group `kvconnector.backends`.

    Methods block, are called from several threads at once, and answer through `request.report`. The core keeps the
    deadline, so they need only give up once `request.remaining` is 0. Any exception becomes a status and a count;
    a `ConnectionError` is retried first.
    """

    can_remove = False
    """Whether `remove` works. Without it, warm-up reuses one fixed block, so as not to leave a new one each time."""

    lookup_only = False
    """Set by the core before `__init__` when `connect` got layouts alone. Warm-up still saves and loads a block."""

    def __init__(self, settings: Settings) -> None:
        """Open the store. Raise `ConfigError` for a wrong setting, and `BackendUnavailable` if it is not there."""
        self.settings = settings

    def count_fault(self, kind: str, message: str) -> None:
        """Count and log a fault that was survived, or met in the background. `kind` is one of a few fixed words."""
        self._on_fault(kind, message)

    _on_fault: Callable[[str, str], None] = Warnings().warn  # the core puts its own in place

    @abstractmethod
    def lookup(self, request: Request) -> None:
        """Report the wanted blocks that are stored, moving no data."""

    @abstractmethod
    def load(self, request: Request) -> None:
        """Pass the wanted blocks to `request.scatter`, and see to it that the next save replaces a corrupt one."""

    @abstractmethod
    def save(self, request: Request) -> None:
        """Store what `request.gather` gives, with its checksums. Report a block once any client could read it."""

    def remove(self, request: Request) -> None:  # noqa: B027
        """Delete the wanted blocks. Called only where `can_remove` is set."""

    def prefetch(self, request: Request) -> None:  # noqa: B027
        """Get ready to load the wanted blocks. `request.remaining` drops to 0 when the hint is withdrawn."""

    def clear(self) -> bool:
        """Delete every block in `settings.namespace` and no other, or return False if the store cannot."""
        return False

    def time_limit(self, operation: str) -> float | None:
        """Return the seconds for a `lookup`, `load`, `save` or `prefetch`, where KVC_TIMEOUT should not govern."""
        return None

    def _adopts(self, scopes: Sequence[Scope], pairs: Sequence[Pair], remaining: Callable[[], float]) -> bool | None:
        """Say whether `pairs` may read the blocks in `scopes`. With None, the core keeps its claims in blocks."""
        return None

    def drain(self, seconds: float) -> bool:
        """Spend up to about `seconds` on work left in the background, and say whether to be called again."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release everything. A call that outlived its deadline may still be running."""
