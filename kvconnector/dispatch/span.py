"""The blocks that one call is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvconnector.backend.group_job import GroupJob
from kvconnector.dispatch import cuts
from kvconnector.dispatch.adoption import Sampled


@dataclass
class Span:
    """Blocks `start` to `end` of a prefix, and their jobs. Every cache group allows a cut after each `step` blocks."""

    jobs: Sequence[GroupJob]
    start: int
    end: int
    step: int
    sampled: Sampled | None = None
    is_identified: bool = True  # False while the model's digest is being computed, when no backend may be asked

    def restorable(self, jobs: Sequence[GroupJob]) -> int:
        return cuts.restorable(jobs, self.start, self.end, self.step)
