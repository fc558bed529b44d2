"""Tracked: what the scheduler's side remembers of one request."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.scheduler.key_inputs import Recipe
from kvconnector_vllm.scheduler.lookup import Search


@dataclass(eq=False)
class Tracked:
    """Positions are in tokens. An admission lasts from when vLLM gives the request blocks until it takes them back."""

    request: Any
    pending_recipe: Future[Recipe | None] | None = None
    recipe: Recipe | None = None
    search: Search | None = None
    prefetch: kvc.Prefetch | None = None
    give_up_at: float | None = None
    """When to stop putting the scheduler off."""
    local: int = 0
    """How much vLLM's own prefix cache held when the scheduler last asked."""
    is_sound: bool | None = None
    """Whether that hit was computed from this request's own content, once that has been checked."""
    noted: int = 0
    """How many of its block hashes have been checked or recorded."""
    offered: int = 0
    audit_until: int | None = None
    """The end of a hit that is recomputed for an audit, or 0 once a hit was not drawn for one."""
    admitted: bool = False
    has_run: bool = False
    """Whether it was given a step in this admission, so that its blocks are not those of a load in flight."""
    planned: int = 0
    """How far its blocks are filled once the steps sent so far have run."""
    may_load: bool = True
    may_save: bool = False
    saves_from_step: int = 0
    saved: int = 0
    """Blocks before this are in the store, or on their way."""
    restorable: int = 0
    """The furthest cut that they add up to."""
    _prefix: kvc.Prefix | None = field(default=None, repr=False)
    _prefix_tokens: int = 0

    def has_recipe(self) -> bool:
        if self.pending_recipe and self.pending_recipe.done():
            done, self.pending_recipe = self.pending_recipe, None
            self.recipe = None if done.exception() else done.result()
        return self.recipe is not None

    def prefix(self, tokens: int | None = None) -> kvc.Prefix:
        """Return the prefix of all known tokens, or of just `tokens`. Hashes again only for blocks that are new."""
        assert self.recipe is not None
        size, known = self.recipe.block_size, self.request.num_tokens
        if self._prefix is None or (
            known != self._prefix_tokens if tokens is None else tokens > len(self._prefix.keys) * size
        ):
            self._prefix = self.recipe.prefix(self.request.all_token_ids, self.request.num_prompt_tokens)
            self._prefix_tokens = known
        return self._prefix if tokens is None else self._prefix.head(tokens // size)

    def leave_queue(self) -> None:
        if self.prefetch:
            self.prefetch.withdraw()
        self.search = self.prefetch = self.give_up_at = None
