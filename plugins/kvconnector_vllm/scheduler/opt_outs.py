"""Reads the limits that a client may set in a request's `kv_transfer_params`, as vLLM's own offloading does."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

logger = init_logger("vllm.kvconnector")

_CHOICES = {"medium": ("CPU", "STORAGE"), "locality": ("LOCAL", "REMOTE")}
# DRAM is the primary tier, which vLLM reads whatever the filter says. A backend that is not here fits every matcher.
_TIERS = {
    "disk": {"medium": "STORAGE", "locality": "LOCAL"},
    **{name: {"medium": "STORAGE", "locality": "REMOTE"} for name in ("files", "s3")},
    **{name: {"medium": "CPU", "locality": "REMOTE"} for name in ("mooncake", "redis", "valkey")},
}
_QUIET_SECONDS = 60.0


@dataclass(frozen=True)
class OptOuts:
    """One request's limits. `max_load_tokens` counts from the end of the hit in vLLM's own prefix cache."""

    max_offload_tokens: float = math.inf
    max_load_tokens: float = math.inf
    load_tiers: frozenset[str] | None = None


class OptOutReader:
    """Reads the limits for an engine whose KVC_BACKEND is `backends`. A bad value is ignored, with a warning."""

    def __init__(self, backends: str) -> None:
        self._tiers = ["disk" if name == "local" else name for name in backends.split(",")]
        self._quiet_until: dict[str, float] = {}

    def read(self, request: Any) -> OptOuts:
        if not isinstance(params := request.kv_transfer_params, dict):
            return OptOuts()
        offload, load = (self._tokens(params, name) for name in ("max_offload_tokens", "max_load_tokens"))
        return OptOuts(offload, load, self._load_tiers(params.get("kv_load_tiers")))

    def _tokens(self, params: dict[str, Any], name: str) -> float:
        if type(value := params.get(name)) is int and value >= 0:
            return min(value, 1 << 40)
        if value is not None:
            self._warn(name, "is not a whole number from 0 up")
        return math.inf

    def _load_tiers(self, entries: object) -> frozenset[str] | None:
        if entries is None:
            return None
        if not isinstance(entries, list):
            self._warn("kv_load_tiers", "is not a list")
            return None
        matchers = [matcher for matcher in map(_matcher, entries) if matcher is not None]
        if len(matchers) < len(entries):
            self._warn(
                "kv_load_tiers", "has an entry other than a medium CPU or STORAGE and a locality LOCAL or REMOTE"
            )
            if not matchers:
                return None
        return frozenset(tier for tier in self._tiers if any(_fits(tier, matcher) for matcher in matchers))

    def _warn(self, name: str, problem: str) -> None:
        """Leave the client's value out, and repeat seldom, so that no client can write to the log or flood it."""
        if time.monotonic() >= self._quiet_until.get(name + problem, 0):
            self._quiet_until[name + problem] = time.monotonic() + _QUIET_SECONDS
            logger.warning("A request's %s in kv_transfer_params %s, so kvconnector ignores that.", name, problem)


def _matcher(entry: object) -> dict[str, str] | None:
    if not isinstance(entry, dict):
        return None
    given = {name: entry[name] for name in _CHOICES if entry.get(name) is not None}
    if all(isinstance(value, str) and value.upper() in _CHOICES[name] for name, value in given.items()):
        return {name: value.upper() for name, value in given.items()}
    return None


def _fits(tier: str, matcher: dict[str, str]) -> bool:
    return tier not in _TIERS or matcher.items() <= _TIERS[tier].items()
