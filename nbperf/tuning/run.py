"""Tuning from start to end: rehearse, survey, search, confirm, roll back."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import torch

from nbperf._compat import compiler
from nbperf.core import hardware, stats
from nbperf.core.frameworks import Frameworks
from nbperf.core.gpus import Gpu
from nbperf.core.progress import Progress
from nbperf.core.rehearsal import Rehearsal
from nbperf.core.repeater import Repeater
from nbperf.core.rollback import Rollback, rolling_back
from nbperf.core.workload import Workload
from nbperf.tuning import moves
from nbperf.tuning.candidate import Candidate, observe, plain, saved_environment
from nbperf.tuning.data import TuneData
from nbperf.tuning.program import Program
from nbperf.tuning.report import TuneReport
from nbperf.tuning.search import Search
from nbperf.tuning.situation import Situation
from nbperf.tuning.survey import Survey
from nbperf.tuning.trying import Timing, Workshop

#: The part of the budget that is kept for confirming the winner.
_CONFIRMING = 0.08
_CLEANING_UP_S = 4.0


@dataclass(frozen=True)
class Options:
    budget: float
    exact: bool
    #: A card to choose the moves for, in place of the one in use.
    gpu: Gpu | None = None


def _is_interrupt(error: BaseException) -> bool:
    """Lightning turns one into ``sys.exit``."""
    return isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt)


def _situation(whole: Workload, rehearsal: Rehearsal, repeater: Repeater, options: Options) -> Situation:
    survey, workload = Survey(), rehearsal.workload
    repeater.reset()
    began = time.perf_counter()
    observe(repeater, workload, survey)
    seconds, discovery = time.perf_counter() - began, survey.watcher.discovery
    device, steps = discovery.device(), max(1, survey.watcher.steps.count)
    present = hardware.gpu_in_use(device.index) if device.type == "cuda" else None
    gpu = present and (options.gpu or present)
    program = Program(whole, rehearsal.setup_statements, survey.sites())
    framework = survey.watcher.framework
    return Situation(
        workload,
        program,
        survey,
        discovery.models(),
        device,
        gpu,
        hardware.cores(),
        options.exact,
        steps,
        seconds / steps,
        framework,
        options.budget,
        gpu != present,
    )


def _expected_compile_s(case: Situation) -> float:
    """Cold, from compiles of ResNets, GPT-2 and small networks on an H100 and on two CPU cores."""
    layers = case.survey.layer_calls * (1.0 if case.survey.watcher.steps.kind else 0.5)
    shapes = 2 if case.has_short_batch and not case.shapes_vary else 1
    return (12 if case.on_gpu else 20) + 0.25 * layers * shapes


class _Tuning:
    def __init__(self, whole: Workload, rollback: Rollback, options: Options, progress: Progress, began: float) -> None:
        self._whole, self._rollback, self._options, self._progress, self._began = (
            whole,
            rollback,
            options,
            progress,
            began,
        )
        self.case: Situation | None = None
        self._workshop: Workshop | None = None
        self._search: Search | None = None
        self._original_s: float | None = None
        self._confirmed: Timing | None = None

    def run(self) -> None:
        rehearsal, repeater, budget = self._rollback.rehearsal, self._rollback.repeater, self._options.budget
        self._progress("Profiling the cell")
        case = self.case = _situation(self._whole, rehearsal, repeater, self._options)
        offered = moves.offered(case) if case.models else []
        # A loop is timed once a graph has been recorded, and a loader's workers have used up their head start.
        usable = {move.name for move in offered if not move.obstacle}
        skipped = max(8 * (moves.GRAPH in usable and case.step_s < 0.05), case.workers * (moves.WORKERS in usable), 1)
        variant = plain(rehearsal.workload)
        run_s = repeater.settle(variant, variant, untimed_steps=skipped)
        original = Candidate(repeater, rehearsal.workload, run_s)
        self._original_s = original.sample()
        workshop = self._workshop = Workshop(case, repeater, original)
        reserve = max(_CONFIRMING * budget, min(0.3 * budget, 10 * original.run_s))
        end = self._began + budget - min(_CLEANING_UP_S, 0.05 * budget)
        self._search = Search(
            workshop,
            original,
            offered,
            deadline=end - reserve,
            compile_s=_expected_compile_s(case),
            progress=self._progress,
            grace_s=max(0.0, min(reserve / 2, reserve - 20 * original.run_s)),
        )
        self._search.run()
        if self._search.best.candidate is not original:
            self._progress("Confirming the winner", 1.0)
            time_s = min(max(reserve, 64 * original.run_s), max(0.1, end - time.perf_counter()))
            self._confirmed = workshop.confirm(self._search.best.candidate, time_s)

    def release(self) -> None:
        if self._search is not None:
            self._search.best.candidate.release()

    def data(self, interrupted: bool) -> TuneData:
        search, timing, source = self._search, self._confirmed, self._whole.source
        trials = tuple(search.trials) if search else ()
        spent_s = time.perf_counter() - self._began
        original_s = timing.old_s if timing else self._original_s
        data = TuneData(
            source,
            "",
            source,
            trials,
            original_s,
            "interrupted" if interrupted else "finished",
            self._options.budget,
            spent_s,
        )
        if search is None or self.case is None or original_s is None:
            return data
        best, result = search.best, timing.speedup if timing else search.best.speedup
        code = best.candidate.code
        if code is None or (timing and stats.verdict(result.low, result.high) != "faster"):
            return msgspec.structs.replace(data, samples=timing.samples if timing else ())
        names = tuple(move.name for move in best.candidate.moves)
        tuned_s, head = original_s / result.ratio, self.case.program.head
        return msgspec.structs.replace(
            data,
            original=head + code.replaced + source.removeprefix(head),
            setup_code=head + code.setup,
            step_code=code.step,
            moves=names,
            tuned_s=tuned_s,
            speedup=result.ratio,
            speedup_interval=(result.low, result.high),
            samples=timing.samples if timing else (),
            gains=tuple(dict.fromkeys(search.gains[name] for name in names if name in search.gains)),
            one_time_s=search.one_time_s,
            break_even=max(1, math.ceil(search.one_time_s / (original_s - tuned_s))) if tuned_s < original_s else None,
            sameness=best.sameness,
        )

    def notes(self, data: TuneData) -> Iterator[str]:
        case, repeater = self.case, self._rollback.repeater
        if case is not None and not case.models:
            yield "The cell calls no model, so there was nothing to tune or to check."
        if case is not None and case.gpu is not None and case.other_card:
            yield (
                f"The moves are those of a {case.gpu.name}, but the times are this GPU's. So autocast was kept "
                f"whatever it gained here."
            )
        if self._options.exact:
            yield "With `--exact`, TF32 and autocast were not tried."
        if repeater.last_step:
            yield (
                f"Steps {repeater.first_step + 1} to {repeater.last_step} of the loop were timed. Whatever first "
                "happens later in it was neither timed nor checked."
            )
        if self._workshop is not None and any(self._workshop.cached.get(move) for move in data.moves):
            yield (
                "Compiled code came from torch's cache. On a new machine the one-time cost is higher, and the "
                "break-even later. `%%compile_bench --cold` measures a compile without the cache."
            )
        if any("autocast" in move for move in data.moves):
            yield "Under autocast the model's outputs have 16 bits. NumPy needs `.float()` first."
        if "cudnn.benchmark" in data.setup_code:
            yield (
                "cuDNN keeps its first choice of kernel for each convolution, so `cudnn.benchmark` was timed only "
                "together with other moves."
            )


def tune(workload: Workload, options: Options, frameworks: Frameworks, progress: Progress) -> TuneReport:
    began, interrupted = time.perf_counter(), False
    with contextlib.ExitStack() as exits:
        exits.callback(saved_environment())
        rollback = exits.enter_context(rolling_back(workload, frameworks, progress))
        tuning = _Tuning(workload, rollback, options, progress, began)
        exits.callback(tuning.release)
        device: torch.device = rollback.rehearsal.watcher.discovery.device()
        try:
            with hardware.preferring(device), compiler.Tracker(rollback.footprint, more_entries=16).active():
                tuning.run()
        except (KeyboardInterrupt, SystemExit) as error:
            if not _is_interrupt(error):
                raise
            interrupted = True
        data = tuning.data(interrupted)
        notes = (*tuning.notes(data), *rollback.notes())
        return TuneReport(data, (), hardware.environment(device), notes)
