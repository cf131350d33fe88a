"""What a fast report holds and saves. Times are in seconds."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from nbperf.allocations.data import OutOfMemory
from nbperf.report.findings import Where


class Applied(Struct, frozen=True):
    name: str
    #: The model, the optimizer, or the data set with its length.
    target: str
    since_step: int


class Declined(Struct, frozen=True):
    name: str
    target: str
    reason: str
    #: The line to change for more, where there is one.
    where: Where = Where()


class FastData(Struct, frozen=True):
    wall_s: float
    steps: int
    #: What the speed-ups have saved, by where they act, and what finding and checking them has taken.
    saved_s: dict[str, float]
    spent_s: float
    applied: tuple[Applied, ...]
    declined: tuple[Declined, ...]
    exact: bool
    ending: Literal["finished", "interrupted", "failed"]
    out_of_memory: OutOfMemory | None = None
    #: Whether more was saved than could be timed. Workers that were never started would have slowed a model on the CPU:
    #: they take cores from its threads, and after each fork every page that it writes is a fault.
    saved_more: bool = False

    def plain_s(self, trust: float = 1.0) -> float:
        """About what the cell would have taken as written, with the savings scaled by ``trust``."""
        return max(1e-9, self.wall_s - self.spent_s + trust * sum(self.saved_s.values()))
