"""One profiled run: the watcher's events drive the clock, the windows and the inspector."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from nbperf._compat import cuda, profiler
from nbperf._compat.interrupts import deferred
from nbperf.allocations.growth import GrowthWatch
from nbperf.allocations.out_of_memory import MemoryWatch
from nbperf.hardware import machine
from nbperf.observe import watch
from nbperf.observe.frameworks import Frameworks
from nbperf.observe.loop_length import planned_passes
from nbperf.observe.steps import StepKind
from nbperf.observe.transfers import watch_transfers
from nbperf.observe.usercode import nested_code
from nbperf.observe.watch import Observer, Watcher
from nbperf.observe.workload import Statement, Workload
from nbperf.profiles import phases
from nbperf.report import units
from nbperf.report.progress import Progress
from nbperf.tools.profile_fit.calibration import Calibration
from nbperf.tools.profile_fit.clock import GAP, PhaseClock, Position, Segment
from nbperf.tools.profile_fit.fast_clock import FastClock
from nbperf.tools.profile_fit.inspector import Inspector
from nbperf.tools.profile_fit.labels import LABELS, CallLabels
from nbperf.tools.profile_fit.lines import LineFollower
from nbperf.tools.profile_fit.needless_work import LOOKS, NeedlessWork
from nbperf.tools.profile_fit.sampler import Sampler
from nbperf.tools.profile_fit.windows import Schedule, Windows

_STARTERS = frozenset(LABELS) - {watch.COMPILE, watch.TRANSFER, watch.GPU_WAIT}
# Calls before promised training count as steps for the windows only after so many.
_PATIENCE = 32
# Bounds on a window in which no step ends, since each event costs over a kilobyte.
_MOST_SEGMENTS = 20_000
_LONGEST_IDLE_S = 2.0
_PREVIEW_AFTER_S = 3.0
_LIVE_AFTER_S, _LIVE_EVERY_S = 1.5, 0.5
_FEW_PASSES = 3


class Session(Observer):
    def __init__(
        self,
        workload: Workload,
        schedule: Schedule,
        *,
        stop_after: int | None,
        frameworks: Frameworks,
        progress: Progress,
        frame: FrameType | None = None,
    ) -> None:
        self.workload, self.stop_after = workload, stop_after
        self.watcher = Watcher(workload, self, frameworks=frameworks, stop_after=stop_after)
        self.inspector, self.memory = Inspector(workload), MemoryWatch(workload)
        self._codes = [frame.f_code] if frame else [each.code for each in workload.statements if each.code]
        self.lines = LineFollower(self._on_line, self._codes)
        self.lines.may_skip = lambda: bool(self.inspector.facts.sources) or self.clock.is_data(self.clock.current[1])
        self.outermost = {id(code) for code in self._codes}
        self.windows = Windows(schedule, self.watcher.discovery, self.outermost)
        self.sampler, discovery = Sampler(self.watcher, self.lines.position), self.watcher.discovery
        self.growth = GrowthWatch(discovery.words, [*self._codes, *(f.__code__ for f in discovery.functions.values())])
        self.needless = NeedlessWork(self.inspector, discovery)
        self.clock = PhaseClock()
        self.fast_clock = FastClock(self.watcher, self.clock, self._resume_full_clock)
        self.calibration = Calibration(self.watcher, self.clock, self.lines)
        #: Called once, some seconds into the run, when the windows have closed.
        self.on_preview: Callable[[], None] | None = None
        #: Called twice a second between two steps, with the number of steps so far.
        self.on_live: Callable[[int], None] | None = None
        self._next_live = 0.0
        self._frame, self._progress = frame, progress
        self._outer: list[tuple[int, float]] = []
        self._labels = CallLabels(self.watcher, self.clock, self.lines, self.inspector)
        self._started = self._trains = self._has_model = self._inside = False
        self._last_of_step: Segment | None = None
        self._seen_whole = True
        self._next_progress = self._last_activity = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.watcher:
            self.clock.began = self.clock.since = self.clock.now()
            try:
                profiler.give_way(self.watcher.patches, self._give_way)
                # Both of these start the CUDA driver, after which a script's CUDA_VISIBLE_DEVICES would be ignored.
                if not self.workload.is_script:
                    watch_transfers(self.watcher)
                    self._switch_windows(self.windows.open_first)
                self.lines.start([*self._codes, *self._likely_drivers()], self._frame)
                self._frame = None
                self.lines.resume()
                with self.sampler.running():
                    yield
            finally:
                with deferred():
                    self._to_full_clock()
                    self.lines.stop()
                    self._finish()
                    self.inspector.finish()

    def run(self, statement: Statement) -> None:
        self._to_full_clock()
        self.lines.resume()
        self.watcher.run(statement)

    def _to_full_clock(self) -> None:
        self.fast_clock.end()
        self.calibration.end()

    def _likely_drivers(self) -> list[Any]:
        """Functions with a loop that the cell calls: followed from their first line, to time the first batch."""
        named = [f.__code__ for name, f in self.watcher.discovery.functions.items() if name in self.workload.names]
        defined = [inner for code in self._codes for inner in nested_code(code) if inner.co_name in self.workload.names]
        return [code for code in (*named, *defined) if {"backward", "step"} & set(code.co_names)]

    def _give_way(self) -> None:
        why = "The code runs a torch profiler of its own, so nbperf stopped recording operators."
        self._switch_windows(lambda: self.windows.refuse(why))

    @contextlib.contextmanager
    def _as_overhead(self) -> Iterator[None]:
        """Our own work, after a wait for the GPU that is the run's."""
        self._to_full_clock()
        label, position, _ = self.clock.current
        self._inside = self.sampler.paused = True
        try:
            if cuda.devices_in_use():
                self.clock.switch(phases.GPU_WAIT, position)
                with contextlib.suppress(RuntimeError):  # The user's own CUDA error is raised where it belongs.
                    machine.synchronize()
            self.clock.switch(phases.OVERHEAD, ())
            yield
        finally:
            self._inside = self.sampler.paused = False
            self.clock.switch(label, position)

    def _switch_windows(self, change: Callable[[], None]) -> None:
        with self._as_overhead():
            self.fast_clock.abandon()
            change()
            self._follow_windows()

    def _follow_windows(self) -> None:
        window = self.windows.operators
        listening = window is not None and window.started
        self.clock.on_segment = window.mark if window and listening else None
        self.clock.recorded = window is not None or self.windows.python is not None
        self.watcher.layers = listening
        self._last_activity = self.clock.now()

    def _bound_window(self) -> None:
        window = self.windows.operators
        idle = not self._outer and self.clock.now() - self._last_activity > _LONGEST_IDLE_S
        finished_or_unbegun = self.watcher.steps.between or not self._started
        if window is not None and (len(window.segments) > _MOST_SEGMENTS or (idle and finished_or_unbegun)):
            if self.watcher.steps.between:
                window.end_step(self._last_of_step)
            self._switch_windows(self.windows.close)

    def _on_line(self, position: Position) -> None:
        self.clock.switch(GAP, position)
        if self.watcher.layers:
            self._bound_window()

    def _label_call(self, module: torch.nn.Module, arguments: Any) -> int:
        weighted = self.watcher.discovery.model_of(module)[1]
        self._has_model = True
        if weighted and arguments is not None and len(arguments) == 2 and isinstance(arguments[1], dict):
            self.memory.calls.called(module, *arguments)
            self.needless.called(module, arguments, self.clock.recorded)
        return self._labels.of_call(module, arguments, weighted)

    def enter(self, activity: str, subject: Any, detail: Any) -> None:
        if self._inside:
            return
        clock, label = self.clock, LABELS[activity]
        position, began = clock.current[1], clock.now()
        outermost = not self._outer
        if outermost:
            self.lines.pause()
            position = self.lines.position(sys._getframe(3))
            is_call = activity is watch.CALL
            if (is_call or activity is watch.BACKWARD) and (position, is_call) not in self._labels.sites:
                position = self._labels.study_site(position, is_call)
        self._outer.append((clock.current[0], clock.now()))
        if activity is watch.CALL:
            label = self._label_call(subject, detail)
        elif activity is watch.STEP_CODE and clock.current[0] == phases.EVALUATION:
            label = phases.EVALUATION
        clock.switch(label, position, began)
        if not self._started and activity in _STARTERS:
            self._start(activity)
        if activity is watch.CLOSURE and self.windows.operators is not None:
            self.windows.operators.closures += 1
        if activity is watch.BACKWARD and not self.watcher.nested:
            self._labels.settle_trained()
            self.memory.calls.went_backward()
            self.needless.generation.trained()
            if torch.is_anomaly_enabled() and self.inspector.facts.anomaly_mode is None:
                self.inspector.facts.anomaly_mode = self.inspector.here()
        elif activity is watch.FETCH and self._labels.undecided:
            self._labels.settle_untrained(own_batch=self._trains)
        elif activity is watch.UPDATE:
            self.inspector.updating(subject, self.watcher.takes_fused)
            if subject not in self.memory.calls.optimizers:
                self.memory.calls.optimizers.add(subject)
                self.needless.gradient_use.updating(subject)
        elif activity is watch.TRANSFER and self._started and not getattr(subject, "is_cuda", False):
            self.inspector.uploading(subject, detail)
            if self.watcher.layers and self.windows.operators is not None:
                self.windows.operators.uploading += getattr(subject, "nbytes", 0)
        elif activity is watch.COMPILE and self.watcher.layers:
            profiler.listen(False)
        if self.watcher.layers and outermost and activity is not watch.COMPILE:
            self._bound_window()
        clock.note_own_work()
        if self.fast_clock.recording:
            self.fast_clock.note(activity, subject, self._state())
            if self.fast_clock.active:
                self.lines.sleep(True)

    def _state(self) -> tuple[Any, ...]:
        outer = [label for label, _ in self._outer]
        return outer, dict(self._labels.undecided), self._labels.has_counted, *self.clock.current[:2]

    def _resume_full_clock(self, state: tuple[Any, ...]) -> None:
        labels, self._labels.undecided, self._labels.has_counted, label, position = state
        clock, counter = self.clock, self.watcher.steps
        self._outer = [(each, clock.since) for each in labels]
        clock.current = [label, position, 0.0]
        self._last_of_step = [] if counter.between else None
        self._seen_whole = False
        self.lines.sleep(False)
        if not labels:
            self.lines.resume()

    def _start(self, activity: str) -> None:
        self._started = True
        self.clock.sets_own_work_apart = self.watcher.discovery.device().type == "cpu" and not cuda.devices_in_use()
        self.clock.start(has_model=activity is not watch.BACKWARD)
        if self.workload.is_script:
            watch_transfers(self.watcher)
        if self.windows.operators is None:  # A long start-up has used up the first window.
            self._switch_windows(self.windows.open_first)

    def leave(self, activity: str, subject: Any, result: Any) -> None:
        if self._inside:
            return
        clock = self.clock
        label, began = self._outer.pop()
        if activity is watch.COMPILE and self.watcher.layers:
            profiler.listen(True)
        if self.watcher.steps.just_completed:
            self._last_of_step = clock.current
        clock.switch(label, clock.current[1])
        self._last_activity = now = clock.since
        site = None
        if activity is watch.FETCH or activity is watch.PREPARE:
            site = self.inspector.fetched(subject, result, now - began)
        elif activity is watch.GPU_WAIT and self._started:
            site = self.inspector.waited(subject, now - began)
        elif activity is watch.COMPILE:
            self.inspector.compiled(self.watcher.steps.count + 1, now - began)
        elif activity is watch.UPDATE and self.watcher.steps.count in LOOKS and not self._outer:
            with self._as_overhead():
                self.needless.look(subject, self.watcher.steps.count)
        if self.fast_clock.recording:
            self.fast_clock.note(None, None, self._state(), site)
        if not self._outer:
            self.lines.resume()
        clock.note_own_work()
        if (
            activity is watch.UPDATE
            and self.fast_clock.has_given_up
            and not self._outer
            and self.watcher.steps.cycle == 1
        ):
            self.calibration.after_update(subject, self.stop_after)

    def descend(self, module: torch.nn.Module) -> None:
        if self.windows.operators is not None:
            self.windows.operators.descend(module)
            if self.windows.is_too_costly() and self._planned_passes() > _FEW_PASSES:
                self._switch_windows(self.windows.discard)

    def _planned_passes(self) -> int:
        return planned_passes(self.lines.adopt(sys._getframe()))

    def ascend(self, module: torch.nn.Module) -> None:
        if self.windows.operators is not None:
            self.windows.operators.ascend()

    def restart(self) -> None:
        if self.fast_clock.recording:
            self.fast_clock.abandon()
        self.clock.restart()
        self._last_of_step = None
        facts = self.inspector.facts
        facts.memory.clear()
        self.growth.restart()
        facts.steps = 0
        if not self._trains:
            facts.batches = facts.rows = facts.most_rows = 0
        self._trains = self.watcher.steps.kind is not StepKind.CALL
        if self.windows.begun:
            self._switch_windows(self.windows.restart)

    def boundary(self, done: int) -> None:
        clock, windows, steps = self.clock, self.windows, self.watcher.steps
        self.lines.pause()
        clock.switch(*clock.current[:2])
        self._last_of_step = None
        if not steps.kind:
            self._labels.has_counted = False
            self.inspector.used()
        self.inspector.end_step(self._seen_whole)
        self._seen_whole = True
        if windows.finished:
            clock.end_step(self._has_model)
            self.inspector.sample_memory(done)
            if self.on_preview is not None and clock.now() - clock.began > _PREVIEW_AFTER_S:
                preview, self.on_preview = self.on_preview, None
                with self._as_overhead():
                    preview()
            if steps.settled and self.growth.is_due(done):
                with self._as_overhead():
                    self.growth.count(done)
            self._show_live(done)
            if self._has_model and not self.needless.generation.is_generating:
                self.fast_clock.at_boundary(done, self.stop_after)
        else:
            self._advance(done)
            self._show_live(done)
        if clock.now() > self._next_progress:
            self._next_progress = clock.now() + 0.25
            self._progress(f"{units.count(done, 'step')} so far", done / self.stop_after if self.stop_after else None)

    def _show_live(self, done: int) -> None:
        """Unlike our other work, this does not wait for the GPU."""
        clock, now = self.clock, self.clock.now()
        if self.on_live is None or clock.recorded or now < max(self._next_live, clock.began + _LIVE_AFTER_S):
            return
        label, position, _ = clock.current
        clock.switch(phases.OVERHEAD, ())
        self.on_live(done)
        clock.switch(label, position)
        self._next_live = now + _LIVE_EVERY_S

    def _advance(self, done: int) -> None:
        windows, steps = self.windows, self.watcher.steps
        counts = steps.settled or done >= _PATIENCE
        if counts and windows.operators is not None and windows.operators.started:
            windows.operators.end_step()
        if counts and windows.python is not None:
            windows.python.steps += 1
        if done == 2:
            windows.planned_passes = self._planned_passes()
        if not (counts and windows.is_due(done, steps.cycle)) or done == self.stop_after:
            self.clock.end_step(self._has_model)
            return

        def change() -> None:
            self.clock.end_step(self._has_model)
            windows.advance(done, steps.cycle)

        self._switch_windows(change)

    def _finish(self) -> None:
        windows, steps = self.windows, self.watcher.steps
        if not steps.kind:
            self._labels.undecided.clear()
            self.inspector.used()
        last = self._last_of_step if steps.between else None
        self.inspector.end_step(self._seen_whole and last is not None)

        def close() -> None:
            window = windows.operators
            if window is not None and window.started and last is not None:
                window.end_step(last)
            if window is not None and window.started and not steps.settled and steps.count < _PATIENCE:
                window.cover(steps.count)
            if windows.python is not None and last is not None:
                windows.python.steps += 1
            windows.close()

        with self._as_overhead():
            self.clock.on_segment = None
            close()
        self._labels.finish()
        self.clock.finish(last)
