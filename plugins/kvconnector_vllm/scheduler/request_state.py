"""Holds what the scheduler side remembers about one request."""

from __future__ import annotations

import itertools
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.scheduler.key_inputs import KeyInputs
from kvconnector_vllm.scheduler.lookup import Lookup
from kvconnector_vllm.scheduler.opt_outs import OptOuts

_SERIALS = itertools.count()


@dataclass(eq=False, slots=True)
class RequestState:
    """One request's state. All positions are in tokens.

    A request is admitted from when vLLM allocates its blocks until vLLM frees them, at its end or at a preemption.
    """

    request: Any
    opt_outs: OptOuts = field(default_factory=OptOuts)
    serial: int = field(default_factory=_SERIALS.__next__)
    """Names the request to the workers. Its id would not do, since a later request may have the same."""
    arrived_at: float = field(default_factory=time.monotonic)
    pending_inputs: Future[KeyInputs | None] | None = None
    inputs: KeyInputs | None = None
    lookup: Lookup | None = None
    hashed_lookup: Lookup | None = None
    """Of the keys that go by vLLM's media hashes, if those are other keys."""
    fork_lookup: Lookup | None = None
    """Of the cache groups that have no window, if another group has one that is not stored at every cut."""
    capped_lookup: Lookup | None = None
    """Of no more than the request may load, if more is stored. A window may be stored at the one cut only."""
    unconfirmed: Lookup | None = None
    """Tells whether the store has the blocks that vLLM's own cache supplied, which were taken to be `saved`."""
    prefetch: kvc.Prefetch | None = None
    give_up_at: float | None = None
    """When to stop answering vLLM with "ask again later", and go on with what has been found."""
    deferred_in: int = -1
    """The last scheduling pass that got that answer."""
    leader: RequestState | None = None
    """The request whose load this one waits for, and `local_before_wait` is what `local` was when that began."""
    local_before_wait: int = 0
    follows_until: float | None = None
    """When to stop waiting for other requests' loads."""
    local: int = 0
    """The length of the hit in vLLM's own prefix cache, when vLLM last asked about the request."""
    is_sound: bool | None = None
    """Whether that hit was computed from this request's own content, or None until that has been checked."""
    noted: int = 0
    """How many of the request's block hashes `Provenance` has checked or recorded."""
    offered: int = 0
    """How many tokens after `local` vLLM was told can be loaded."""
    offered_by_tier: dict[str, int] = field(default_factory=dict)
    queued_by_tier: dict[str, int] = field(default_factory=dict)
    """The tokens that were being loaded for other requests when the offer was made."""
    declined: int = 0
    """How many further tokens are stored, but would take longer to load than to compute."""
    audit_until: int | None = None
    """The end of a hit that is recomputed for an audit, 0 if the hit was not chosen for one, or None if undecided."""
    admitted: bool = False
    has_run: bool = False
    """Whether it has been scheduled since it was admitted, which means that no load is still filling its blocks."""
    planned: int = 0
    """How far its blocks are filled once the steps sent so far have run."""
    due_at: float = 0
    """Until a step reaches this position, the request only generates tokens and has nothing to save."""
    may_load: bool = True
    may_save: bool = False
    saves_from_step: int = 0
    """The first step that may save. Until then, a load by another connector may yet be reported as failed."""
    saved: int = 0
    """The blocks before this position are stored, or are being saved."""
    failed_from: float = math.inf
    """Where the earliest save failed that has not been tried again."""
    retries: int = 0
    cuts: tuple[int, ...] = ()
    """Where the store's prompts end or part from this one. Later requests are likely to resume there too."""
    marks: dict[str, Any] | None = None
    """The `kv_transfer_params` of its response."""
    restorable: int = 0
    """The furthest cut at which an engine could resume from those blocks."""
    sent: int = 0
    """How many blocks of its prefix the workers have."""
    _prefix: kvc.Prefix | None = field(default=None, repr=False)
    _prefix_tokens: int = 0

    def has_inputs(self) -> bool:
        """Return whether the key inputs are known, after taking them from the background thread if it has finished."""
        if self.pending_inputs and self.pending_inputs.done():
            done, self.pending_inputs = self.pending_inputs, None
            self.inputs = None if done.exception() else done.result()
        return self.inputs is not None

    def has_keys(self) -> bool:
        """Return whether the request's blocks have keys, after extending its prefix to all the known tokens."""
        if not self.has_inputs() or (inputs := self.inputs) is None:
            return False
        request, known = self.request, self._prefix_tokens
        try:
            if self._prefix is None or known <= inputs.lookahead:
                self._prefix = inputs.prefix(request.all_token_ids, request.num_prompt_tokens)
                if (tiers := self.opt_outs.load_tiers) is not None:
                    self._prefix = self._prefix.limited(load_tiers=tiers)
            elif known < request.num_tokens:
                self._prefix = inputs.extended(self._prefix, request.all_token_ids, known)
        except ValueError:  # a negative token id, which stands for content that is not known
            self.inputs = None
            return False
        self._prefix_tokens = request.num_tokens
        return True

    def prefix(self) -> kvc.Prefix:
        """Return the prefix as of the last call of `has_keys`, which must have returned True."""
        assert self._prefix is not None
        return self._prefix

    def use_hashed_media(self) -> None:
        """Change to the keys that go by vLLM's media hashes, and forget the lookups."""
        assert self.inputs is not None
        self.inputs = self.inputs.with_hashed_media()
        self._prefix = self.lookup = self.hashed_lookup = self.fork_lookup = self.capped_lookup = None

    def leave_queue(self) -> None:
        """Withdraw the prefetch and forget the lookup, which only a waiting request needs."""
        if self.prefetch:
            self.prefetch.withdraw()
        self.lookup = self.hashed_lookup = self.fork_lookup = self.capped_lookup = None
        self.prefetch = self.give_up_at = self.leader = self.follows_until = None
