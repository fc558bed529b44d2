"""Chooses the blocks of each cache group that a load fills or a save stores."""

from __future__ import annotations

from typing import Any

from kvconnector_vllm.common.groups import Group, Groups
from kvconnector_vllm.scheduler.lookup import last_cut
from kvconnector_vllm.scheduler.request_state import RequestState


class BlockTables:
    """Reads requests' blocks from vLLM's `KVCacheManager`, which is `blocks`. A table has None for a block left out."""

    def __init__(self, groups: Groups, blocks: Any, retention_interval: int | None) -> None:
        self._groups, self._blocks = groups, blocks
        # Only a group without a window shows where prompts part. A model that has none keeps the window of every cut.
        has_full = any(group.window is None for group in groups.members)
        self._interval = retention_interval if has_full and retention_interval is not None else groups.stride

    @property
    def leaves_out_cuts(self) -> bool:
        """Whether some cuts of a saved prompt get no sliding window, so that no request can resume there."""
        return self._interval != self._groups.stride and any(map(_slides, self._groups.members))

    def held(self, tracked: RequestState, start: int, end: int) -> list[list[Any]]:
        """Return each group's blocks from token `start` to `end`, as far as vLLM keeps them."""
        held = self._blocks.get_blocks(tracked.request.request_id).blocks
        spans = (held[g.number][start // g.block_size : end // g.block_size] for g in self._groups.members)
        return [[None if block.is_null else block for block in span] for span in spans]

    def to_save(self, tracked: RequestState, start: int, end: int) -> list[list[Any]]:
        """Return those of the `held` blocks from which a later request could resume."""
        tables = self.held(tracked, start, end)
        for group, table in zip(self._groups.members, tables, strict=True):
            first = start // group.block_size
            if group.is_state:
                table[:] = [block if _holds_state(block, at, group) else None for at, block in enumerate(table, first)]
            elif _slides(group):
                done = 0
                for cut in self._cuts(tracked, start, end):
                    needed = group.needed_at(cut)
                    unneeded = slice(done, max(done, min(needed.start - first, len(table))))
                    table[unneeded] = [None] * (unneeded.stop - done)
                    done = min(needed.stop - first, len(table))
        return tables

    def _cuts(self, tracked: RequestState, start: int, end: int) -> list[int]:
        """Return in order the cuts after token `start` that get their window, at least as far as token `end`.

        They are those that vLLM's own prefix cache keeps, and every cut of the output, which may end anywhere.
        """
        assert tracked.inputs is not None
        request, stride, interval = tracked.request, self._groups.stride, self._interval
        prompt = tracked.inputs.covered(request.num_prompt_tokens)
        output = max(prompt // stride * stride, start + stride)
        cuts = {*range(output, max(output, end) + 1, stride), *tracked.cuts, request.shared_prefix_boundary}
        cuts.add(last_cut(tracked.prefix(), stride, max(0, prompt - 1)))  # where the same prompt resumes
        if interval:
            cuts.update(range(start // interval * interval, end + interval, interval))
        return sorted(cut // stride * stride for cut in cuts if cut >= start + stride)


def _slides(group: Group) -> bool:
    return group.window is not None and not (group.is_state or group.is_chunked)


def _holds_state(block: Any, place: int, group: Group) -> bool:
    """Return whether vLLM has cached `block` as the state at its end, so it is not a running or speculative state."""
    return block is not None and block.block_hash_num_tokens == (place + 1) * group.block_size
