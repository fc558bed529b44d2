"""Holds what the scheduler side remembers about one request."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.scheduler.key_inputs import KeyInputs
from kvconnector_vllm.scheduler.lookup import Lookup


@dataclass(eq=False)
class RequestState:
    """One request's state. All positions are in tokens.

    A request is admitted from when vLLM allocates its blocks until vLLM frees them, at its end or at a preemption.
    """

    request: Any
    pending_inputs: Future[KeyInputs | None] | None = None
    inputs: KeyInputs | None = None
    lookup: Lookup | None = None
    prefetch: kvc.Prefetch | None = None
    give_up_at: float | None = None
    """When to stop answering vLLM with "ask again later", and go on with what has been found."""
    local: int = 0
    """The length of the hit in vLLM's own prefix cache, when vLLM last asked about the request."""
    is_sound: bool | None = None
    """Whether that hit was computed from this request's own content, or None until that has been checked."""
    noted: int = 0
    """How many of the request's block hashes `Provenance` has checked or recorded."""
    offered: int = 0
    """How many tokens after `local` vLLM was told can be loaded."""
    audit_until: int | None = None
    """The end of a hit that is recomputed for an audit, 0 if the hit was not chosen for one, or None if undecided."""
    admitted: bool = False
    has_run: bool = False
    """Whether it has been scheduled since it was admitted, which means that no load is still filling its blocks."""
    planned: int = 0
    """How far its blocks are filled once the steps sent so far have run."""
    may_load: bool = True
    may_save: bool = False
    saves_from_step: int = 0
    """The first step that may save. Until then, a load by another connector may yet be reported as failed."""
    saved: int = 0
    """The blocks before this position are stored, or are being saved."""
    restorable: int = 0
    """The furthest cut at which an engine could resume from those blocks."""
    _prefix: kvc.Prefix | None = field(default=None, repr=False)
    _prefix_tokens: int = 0

    def has_inputs(self) -> bool:
        """Return whether the key inputs are known, after taking them from the background thread if it has finished."""
        if self.pending_inputs and self.pending_inputs.done():
            done, self.pending_inputs = self.pending_inputs, None
            self.inputs = None if done.exception() else done.result()
        return self.inputs is not None

    def prefix(self, tokens: int | None = None) -> kvc.Prefix:
        """Return the prefix of all known tokens, or of the first `tokens`. It is rebuilt only if it lacks some."""
        assert self.inputs is not None
        size, known = self.inputs.block_size, self.request.num_tokens
        if self._prefix is None or (
            known != self._prefix_tokens if tokens is None else tokens > len(self._prefix.keys) * size
        ):
            self._prefix = self.inputs.prefix(self.request.all_token_ids, self.request.num_prompt_tokens)
            self._prefix_tokens = known
        return self._prefix if tokens is None else self._prefix.head(tokens // size)

    def leave_queue(self) -> None:
        """Withdraw the prefetch and forget the lookup, which only a waiting request needs."""
        if self.prefetch:
            self.prefetch.withdraw()
        self.lookup = self.prefetch = self.give_up_at = None
