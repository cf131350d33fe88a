"""Running a rehearsed workload again and again, from the same state, and timing its steps."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbperf._compat import dynamo
from nbperf.core import hardware
from nbperf.core.frameworks import Frameworks
from nbperf.core.quarantine import Quarantine
from nbperf.core.rehearsal import Rehearsal, StepLimit
from nbperf.core.snapshot import Snapshot
from nbperf.core.watch import Observer, Watcher

#: Puts a variant in place for one run, and gives the function that runs the workload under it.
Variant = Callable[[Watcher | None], contextlib.AbstractContextManager[Callable[[], object]]]
_BLOCK_S = 0.06
_SLOW_S = 0.25


@dataclass(frozen=True)
class Outcome:
    steps: int
    stopped: bool
    wall_s: float
    #: From the end of the first step to the last boundary, or ``None`` where there was no such stretch.
    step_s: float | None


class _Stopwatch(Observer):
    """Synchronises at two boundaries only: between them the host runs ahead of the GPU, as it does in training."""

    def __init__(self, last: int | None, limit: StepLimit | None, patient: bool) -> None:
        self.watcher: Watcher
        self.step_s: float | None = None
        self._last, self._limit, self._patient = last, limit, patient
        self._began = 0.0

    def boundary(self, done: int) -> None:
        steps = self.watcher.steps
        if done == 1:
            hardware.synchronize()
            self._began = time.perf_counter()
        if self._limit.reached(steps) if self._limit else done == self._last and (steps.settled or not self._patient):
            hardware.synchronize()
            self.step_s = (time.perf_counter() - self._began) / (done - 1) if done > 1 else None
            self.watcher.stop()


class Repeater:
    """A short workload is timed whole. A long loop, or a trainer's fit, is timed over a few steps and stopped."""

    def __init__(self, rehearsal: Rehearsal, frameworks: Frameworks, quarantine: Quarantine) -> None:
        self._frameworks, self._quarantine = frameworks, quarantine
        self._workload, self._discovery = rehearsal.workload, rehearsal.watcher.discovery
        self._start = rehearsal.snapshot
        self._patient = rehearsal.watcher.steps.settled
        self._rebound = rehearsal.snapshot.rebound_names()
        #: The boundary at which a run is stopped, where it is.
        self.last_step: int | None = None
        self.steps = max(1, rehearsal.watcher.steps.count)
        #: How often a compiler has worked during these runs.
        self.compiles = 0
        self._in_a_row = self._slow = False
        if self._start.has_lazy_modules:
            # Going back to before the first call would have every trial initialise, and compile, afresh.
            self._start = Snapshot(self._workload, rebinding=self._rebound)

    def _compiling(self, on: bool) -> None:
        self.compiles += on
        self._quarantine.compiling = on

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        callbacks = dynamo.compile_callbacks(lambda *why: self._compiling(True), lambda *why: self._compiling(False))
        self._quarantine.forget_saves()
        with self._quarantine.active(muted=True), callbacks:
            yield

    def reset(self) -> None:
        self._start.restore()

    def watched(
        self, variant: Variant, *, last: int | None = None, limit: StepLimit | None = None, afresh: bool = True
    ) -> Outcome:
        """One run, with its steps counted."""
        if afresh:
            self._start.restore()
        self._workload.namespace.update(self._rebound)
        stopwatch = _Stopwatch(last or self.last_step, limit, self._patient)
        watcher = Watcher(self._workload, stopwatch, frameworks=self._frameworks, discovery=self._discovery)
        stopwatch.watcher = watcher
        with self._shielded(), variant(watcher) as run, watcher:
            hardware.synchronize()
            began = time.perf_counter()
            try:
                run()
            finally:
                hardware.synchronize()
                wall_s = time.perf_counter() - began
        return Outcome(watcher.steps.count, watcher.stopped, wall_s, stopwatch.step_s)

    def calibrate(self, eager: Variant, run_s: float, steps: int) -> float:
        """Choose how to time a workload that runs to its end, and return about what one run takes.

        Runs in a row are best, but a workload that keeps its progress in an object, as trainers do, makes no step
        the second time, or fails. That one is restored before every run.
        """
        self._slow = run_s > _SLOW_S
        self._in_a_row = self.steps == 1
        if not self._slow:
            try:
                in_a_row_s = self._block(eager, self._block(eager, run_s) * self.steps) * self.steps
                self._in_a_row = self.watched(eager, afresh=False).steps == steps
            except Exception:
                self._in_a_row = False
            else:
                return in_a_row_s if self._in_a_row else run_s
        return run_s

    def sample(self, variant: Variant, run_s: float) -> float | None:
        """Seconds a step, or ``None`` if the compiler worked meanwhile. ``run_s`` is about what one run takes."""
        collects, compiles = gc.isenabled(), self.compiles
        try:
            gc.disable()  # A full collection takes longer than a block, and would land on one variant.
            if self._in_a_row:
                seconds: float | None = self._block(variant, run_s)
            else:
                outcome = self.watched(variant)
                seconds = outcome.step_s if self.last_step else outcome.wall_s / self.steps
        finally:
            if collects:
                gc.enable()
        return seconds if compiles == self.compiles else None

    def _block(self, variant: Variant, run_s: float) -> float:
        # A restore is followed by an untimed run, which creates optimizer state and warms caches. Slow runs are few,
        # so they go on from where the last one ended.
        runs, namespace = max(1, round(_BLOCK_S / run_s)), self._workload.namespace
        if not self._slow:
            self._start.restore()
        with self._shielded(), variant(None) as run:
            if not self._slow:
                run()
            hardware.synchronize()
            began = time.perf_counter()
            for _ in range(runs):
                namespace.update(self._rebound)
                run()
            hardware.synchronize()
            return (time.perf_counter() - began) / runs / self.steps
