"""What a profile_fit report holds and saves. Times are in seconds."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from nbperf.fit.calltree import Call, FunctionTime
from nbperf.trace.summary import Summary


class StepSample(Struct, frozen=True, array_like=True):
    """One step or, in a long run, several neighbours joined."""

    first: int
    steps: int
    mean_s: float
    longest_s: float
    mark: Literal["", "warm-up", "recorded", "outlier"]


class SourceLine(Struct, frozen=True, array_like=True):
    number: int
    text: str
    seconds: float


class Listing(Struct, frozen=True):
    title: str
    lines: tuple[SourceLine, ...]


class Window(Struct, frozen=True):
    """Steps ``first`` to ``first + steps - 1`` under torch.profiler. Without steps, it covers the cell."""

    first: int
    steps: int
    summary: Summary


class PythonCalls(Struct, frozen=True):
    first: int
    steps: int
    tree: Call
    functions: tuple[FunctionTime, ...]


class ProfileData(Struct, frozen=True):
    steps: int
    step_kind: Literal["call", "backward", "update"]
    ended: Literal["running", "finished", "stopped", "interrupted", "failed"]
    phases: dict[str, float]
    #: An average warm step. ``clean`` says whether it and ``phases`` are free of the profilers' cost.
    step_phases: dict[str, float]
    clean: bool
    samples_per_step: float | None
    series: tuple[StepSample, ...]
    listings: tuple[Listing, ...]
    window: Window | None
    python: PythonCalls | None
    #: The precision that the model ran in, and the card's peak for it in FLOP/s.
    precision: str = ""
    peak_flops: float | None = None

    @property
    def wall_s(self) -> float:
        return sum(self.phases.values())

    @property
    def step_s(self) -> float:
        return sum(self.step_phases.values())

    @property
    def gpu_step_s(self) -> float | None:
        """The GPU's busy time in one step, or ``None`` without a GPU trace."""
        if self.window is None or not self.window.summary.gpu_phases:
            return None
        return self.window.summary.gpu_busy_s / max(1, self.window.steps)

    @property
    def gpu_busy_share(self) -> float | None:
        """Against an unrecorded step: the profiler slows the host, but hardly the kernels."""
        whole = self.step_s or (self.window.summary.duration_s if self.window else 0.0)
        return None if self.gpu_step_s is None or not whole else min(1.0, self.gpu_step_s / whole)
