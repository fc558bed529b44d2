"""Makes a connector's scopes from its model and layouts, once the model's digest is known."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvconnector.dispatch.adoption import Sampled
from kvconnector.keys import digest_pairs
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import Warnings, logger

_UNKNOWN = ModelIdentity("not known yet")  # lets a call check its arguments; it never reaches a backend


@dataclass(frozen=True)
class Scopes:
    """One scope for each layout under the model's full digests, and one under its sampled digests."""

    full: tuple[Scope, ...]
    sampled: tuple[Scope, ...]
    pairs: tuple[digest_pairs.Pair, ...]

    @property
    def is_identified(self) -> bool:
        return self.full[0].model is not _UNKNOWN

    def sampled_for(self, prefix: Prefix | None) -> Sampled | None:
        """Return where else a prefix may be stored, if its model or its adapter has a sampled digest too."""
        pairs = self.pairs + (prefix._pairs if prefix else ())
        return Sampled(pairs, self.sampled) if pairs else None


class ModelScopes:
    """Gives the scopes for each call, without ever waiting for the model's digest."""

    def __init__(self, model: ModelIdentity, layouts: Sequence[Layout], settings: Settings, warnings: Warnings) -> None:
        self.model = model
        self._layouts, self._settings, self._warnings = layouts, settings, warnings
        self._known: Scopes | None = None
        self._has_missed = False

    def scopes(self) -> Scopes:
        if self._known is None and self.model._is_settled:
            try:
                self._known = self._bind(self.model)
                if self._has_missed:
                    logger.info("the weights' digest is ready: identity %s", self._known.full[0]._short_id)
            except (OSError, ValueError) as error:
                self._warnings.warn("identity", f"the model cannot be identified, so every request misses: {error}")
        elif self._known is None and not self._has_missed:
            self._has_missed = True
            logger.info("requests miss and are not saved until the weights' digest has been computed")
        return self._known or self._bind(_UNKNOWN)

    def _bind(self, model: ModelIdentity) -> Scopes:
        namespace, version = self._settings.namespace, self._settings.weights_version
        full, sampled = (
            tuple(Scope(namespace, identity, version, layout) for layout in self._layouts)
            for identity in (model._read_as(digest_pairs.as_full), model._read_as(digest_pairs.as_sampled))
        )
        return Scopes(full, sampled, model._pairs)
