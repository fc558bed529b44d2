"""Notices that the weights may have changed, and chooses the version under which KV is stored from then on."""

from __future__ import annotations

import functools
import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm.logger import init_logger

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.common.call_stack import callers
from kvconnector_vllm.messages import PARTIAL
from kvconnector_vllm.scheduler.store import Store

logger = init_logger("vllm.kvconnector")

_DEFAULT_LABEL = "default"
# vLLM's own worker methods that replace weights, and those that leave them alone. Any other may do either.
_UPDATES = ("finish_weight_update", "reload_weights", "reset_weights", "update_weights")
_HARMLESS = (
    "compute_weight_checksums",
    "get_model_inspection",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
)


class WeightChanges:
    """Watches vLLM's `EngineCore` for a cache reset, a weight update or a new weight version, here called its label.

    Each of those calls `on_doubt` and suspends `store`. vLLM resets at the start of a pause, before any update. So the
    version is chosen only when the engine runs again, after every worker has sent a checksum of its weights.
    """

    def __init__(self, store: Store, workers: int, overrides: Mapping[str, Any], on_doubt: Callable[[], None]) -> None:
        self._store, self._workers, self._overrides, self._on_doubt = store, workers, overrides, on_doubt
        # What the version in use was chosen for.
        self._version: str | None = None
        self._named, self._label = store.settings.weights_version, _DEFAULT_LABEL
        self._checksums: list[str] | None = []  # empty until the first check, and None if they could not be read
        # What has happened since.
        self._was_updated = self._was_called = False
        self._is_untouched = True  # neither of those has ever happened
        self._has_encoded = self._encoder_is_stale = False
        self._check = 0
        self._answers: list[str | None] | None = None  # None until the workers have been asked
        self._engine = next((caller for caller in callers("__init__") if hasattr(caller, "_reset_caches")), None)
        if self._engine is not None:
            self._watch(self._engine)

    def reset(self) -> None:
        """Record a connector reset. One that a user asks for declares a change, unlike that of a pause or a sleep."""
        self._was_updated |= self._engine is None or self._engine not in callers("_reset_caches")
        self._doubt()

    def can_trust_encoder(self) -> bool:
        """Record that a request with media is about to run, and say whether vLLM's encoder cache fits the weights."""
        self._has_encoded = True
        if self._encoder_is_stale:
            logger.warning_once(
                "vLLM's encoder cache may be of earlier weights, so kvconnector saves no request with media until that "
                "cache is reset."
            )
        return not self._encoder_is_stale

    def take_check(self) -> int | None:
        """Return the number under which the workers are now to send checksums, or None."""
        if not self._store.is_suspended or self._store.is_opening or self._answers is not None:
            return None
        if self._engine is not None and self._engine.is_sleeping():  # the weights may not even be in memory
            return None
        self._answers = []
        return self._check

    def add_checksums(self, checksums: Iterable[tuple[int, str | None]]) -> None:
        if self._answers is not None:
            self._answers += [checksum for check, checksum in checksums if check == self._check]

    def take_model(self) -> kvc.ModelIdentity | None:
        """Resume the store if every worker has answered, and return the identity that the workers are to use."""
        if self._answers is None or len(self._answers) < self._workers:
            return None
        checksums, self._answers = _complete(self._answers), None
        label = _DEFAULT_LABEL if self._engine is None else self._engine.get_weight_version()
        self._is_untouched &= not (self._was_updated or self._was_called)
        self._version = self._choose(label, checksums)
        self._label, self._checksums, self._was_updated, self._was_called = label, checksums, False, False
        return self._store.resume(self._version)

    def _choose(self, label: str, checksums: list[str] | None) -> str | None:
        """Return the version for the weights that have `checksums`, or None for those that the engine started with."""
        at_start = _complete(self._store.checksums)
        before = at_start if self._checksums == [] else self._checksums
        is_unchanged = bool(checksums) and checksums == before and not (self._was_updated or self._was_called)
        # In a rolling update, the file may name the next weights before this engine has them.
        if not is_unchanged and (named := self._read_named()) not in (None, self._named):
            logger.info("kvconnector now stores KV under KVC_WEIGHTS_VERSION=%r.", named)
            self._named = named
            return named
        if label == self._label and is_unchanged:
            return self._version
        if label != self._label and checksums:
            is_first = self._is_untouched and checksums == at_start
            if is_first and label == _DEFAULT_LABEL:
                return None
            # Labels are often step numbers, which another training run from the same checkpoint has too.
            if is_first or not any(checksum.startswith(PARTIAL) for checksum in checksums):
                logger.info("kvconnector now stores KV under vLLM's weight version %r.", label)
                return json.dumps([label, checksums])
        logger.warning(
            "The weights may have changed and have no new version that tells them from all others, so kvconnector now "
            "shares KV with no other engine. To share again, set KVC_WEIGHTS_VERSION in the file KVC_ENV_FILE."
        )
        return secrets.token_hex(16)

    def _read_named(self) -> str | None:
        try:
            return Settings.load(**self._overrides).weights_version
        except kvc.ConfigError as error:
            logger.warning("kvconnector could not read the weights' new version: %s", error)
            return None

    def _doubt(self) -> None:
        self._check, self._answers = self._check + 1, None
        self._store.is_suspended, self._encoder_is_stale = True, self._has_encoded
        self._on_doubt()

    def _watch(self, engine: Any) -> None:
        call, set_label, reset_encoder = engine.collective_rpc, engine.set_weight_version, engine.reset_encoder_cache

        # A checksum misses the experts of other data-parallel ranks, and weights that a kernel keeps to itself.
        @functools.wraps(call)  # vLLM reads the signature when it decodes a client's call
        def note_and_call(method: Any, *more: Any, **named: Any) -> Any:
            self._was_called |= method not in _HARMLESS
            self._was_updated |= method in _UPDATES
            # A pause that clears no cache has not reset the connector.
            if method in _UPDATES or (method not in _HARMLESS and engine.is_sleeping()):
                self._doubt()
            return call(method, *more, **named)

        @functools.wraps(set_label)
        def note_and_set(weight_version: str) -> None:
            if weight_version != engine.get_weight_version():
                self._doubt()
            set_label(weight_version)

        @functools.wraps(reset_encoder)
        def reset_and_note() -> None:
            reset_encoder()
            self._has_encoded = self._encoder_is_stale = False

        engine.collective_rpc, engine.set_weight_version = note_and_call, note_and_set
        engine.reset_encoder_cache = reset_and_note


def _complete(checksums: list[str | None]) -> list[str] | None:
    """Return the workers' checksums in a fixed order, or None if a worker has none."""
    known = sorted(filter(None, checksums))
    return known if len(known) == len(checksums) else None
