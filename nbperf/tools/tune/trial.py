"""One trial: write a recipe's code, check that it trains the same, and time it against the best so far."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass

from nbperf._compat import compiler, dynamo, graphs
from nbperf.errors import NbperfError
from nbperf.hardware import machine
from nbperf.measure import agreement, distance, rounds, stats
from nbperf.measure.agreement import Agreement
from nbperf.measure.same_draws import same_draws
from nbperf.report import units
from nbperf.sandbox.repeater import Repeater
from nbperf.tools.tune import moves
from nbperf.tools.tune.candidate import Candidate
from nbperf.tools.tune.context import Context
from nbperf.tools.tune.data import Sameness
from nbperf.tools.tune.moves import Move
from nbperf.tools.tune.training_check import TrainingCheck
from nbperf.tools.tune.training_record import TrainingRecord, TrainingRecorder, in_float64

_FEWEST_STEPS, _FEWEST_ON_GPU, _MOST_STEPS = 3, 8, 10
_DECISIVE_ROUNDS, _ENOUGH_ROUNDS = 4, 12
#: An undecided candidate is timed for longer than ``_BRIEF_S`` if its speed-up, or its interval's end, is above these.
_PROMISING, _PROMISING_HIGH, _BRIEF_S = 1.03, 1.5, 3.0
#: The winner is timed until the ends of its interval are this close.
_PRECISE_WIDTH = 1.05
#: Two candidates are timed for this many seconds or runs, whichever is longer, within this share of the budget.
_RACE_S, _RACE_RUNS, _RACE_SHARE = 6.0, 32, 1 / 6
#: An undecided speed-up above this gets the whole share, or a busy machine would cost the user a large gain.
_LARGE = 1.15
SHORTEST_RACE_S = 0.1
#: The shares of the budget that one check, and the run in float64, may take.
_CHECK_SHARE, _FLOAT64_SHARE = 0.01, 0.03
#: float64 takes about so many times as long, with and without hardware for it.
_FLOAT64_SLOWDOWN, _WORST_FLOAT64_SLOWDOWN = 4, 32
#: Its weights, gradients and optimizer state take this many times the float32 weights' memory.
_FLOAT64_COPIES = 10
#: A check may reach the second pass of a loader that is shorter than this many checks.
_SHORT_EPOCH_CHECKS = 8


class Rejected(Exception):
    """A candidate that ran, and must not be used."""

    def __init__(self, why: str, overflowed: bool = False) -> None:
        super().__init__(why)
        self.overflowed = overflowed


@dataclass(frozen=True)
class Timing:
    samples: tuple[tuple[float | None, ...], ...]
    speedup: stats.Speedup

    @property
    def old_s(self) -> float:
        return stats.median_s(self.samples[0])

    @property
    def new_s(self) -> float:
        return stats.steady_s(self.samples[0], self.speedup)


def _settled(brief_end: float, usual_end: float, samples: rounds.Samples) -> bool:
    """Return whether enough rounds were timed: the answer is clear, or the candidate is worth no more time."""
    old, new = samples.values()
    result = stats.speedup(old, new)
    if result is not None and len(old) >= _DECISIVE_ROUNDS and stats.verdict(result.low, result.high) != "unclear":
        return True
    now = time.perf_counter()
    if result is not None and result.low <= 1 and (result.ratio > _PROMISING or result.high > _PROMISING_HIGH):
        return now > usual_end and result.ratio < _LARGE
    return len(old) >= _ENOUGH_ROUNDS or now > brief_end


def _precise(samples: rounds.Samples) -> bool:
    result = stats.speedup(*samples.values()) if len(samples["old"]) >= _ENOUGH_ROUNDS else None
    return result is not None and result.high / result.low < _PRECISE_WIDTH


def _race(old: Candidate, new: Candidate, budget_s: float, enough: Callable[[rounds.Samples], bool]) -> Timing:
    samples = rounds.run_rounds({"old": old.sample, "new": new.sample}, budget_s, enough=enough)
    result = stats.speedup(samples["old"], samples["new"])
    if result is None:
        raise NbperfError("it kept compiling again, or made fewer steps")
    return Timing(tuple(map(tuple, samples.values())), result)


def _precision(context: Context, recipe: Sequence[Move]) -> str:
    weights = (each for model in context.models for each in model.parameters())
    own = distance.precision_of(weights, bool(context.convolutions))
    return agreement.coarsest(
        ["float32", own, "bfloat16" * context.profile.autocasts, *(move.precision for move in recipe)]
    )


def _complaint(measures: Sequence[Agreement]) -> str:
    for each in measures:
        if each.error is None and not each.allowed:
            return f"its {each.what} are not the same"
        if each.error is None:
            return f"its {each.what} are not finite, or not the same in number"
        if not each.holds:
            return f"its {each.what} are off by {each.error:.2g}, where rounding explains {each.allowed:.2g}"
    return ""


def _began_from_cache(counts: Sequence[tuple[int, int]]) -> bool:
    """From the hits and misses at first, and after each compile. A hit after a miss may be what that miss left."""
    (first_hits, first_misses), *later = counts
    return any(hits > first_hits and misses == first_misses for hits, misses in later)


class TrialRunner:
    def __init__(self, context: Context, base: Repeater, original: Candidate) -> None:
        self._context, self._base, self._original = context, base, original
        fewest = _FEWEST_ON_GPU if context.device.type == graphs.DEVICE and context.step_s < 1 else _FEWEST_STEPS
        self._steps = max(fewest, min(_MOST_STEPS, int(_CHECK_SHARE * context.budget_s / context.step_s)))
        self._weights = list({id(each): each for model in context.models for each in model.parameters()}.values())
        self._short_batch = context.has_short_batch
        #: The time so far in runs of the original that all trials share.
        self.reference_s = 0.0
        #: What a check of the original takes, by whether it had the same draws.
        self._checking_s = {False: math.inf, True: math.inf}
        #: For each move that compiles, whether its first trial took code from torch's cache.
        self.cached: dict[str, bool] = {}

    @property
    def first_trial_s(self) -> float:
        """About what it takes: its check, four runs of the original to judge by, and the fewest rounds of timing."""
        return 5 * self._steps * self._context.step_s + (4 * rounds.FEWEST_ROUNDS + 2) * self._original.run_s

    def _recorder(self, seed: int = 0, rounding: str = "") -> TrainingRecorder:
        loader = self._context.loader
        # With workers, random augmentations differ, and so does the order of a second pass.
        alone = loader is not None and not loader.num_workers
        if alone and loader is not None and not self._context.profile.random_data and isinstance(loader.dataset, Sized):
            alone = len(loader) < _SHORT_EPOCH_CHECKS * self._steps
        if loader is not None and loader.num_workers and loader.worker_init_fn is None:
            alone = any(not move.obstacle for move in moves.workers(self._context))  # They differ by the number too.
        context = self._context
        models = [each for each in context.models if id(each) not in context.new_models]
        return TrainingRecorder(
            models, context.device, self._steps, seed, alone, rounding, self._short_batch, bool(context.new_models)
        )

    def _record(
        self, candidate: Candidate, recorder: TrainingRecorder, same: bool, *, float64: bool = False
    ) -> TrainingRecord:
        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with (
                in_float64(self._context.models, self._context.profile.optimizers)
                if float64
                else contextlib.nullcontext(),
                same_draws(recorder.record.inner_dropout) if same else contextlib.nullcontext(),
            ):
                yield

        seconds = candidate.observe(recorder, self._steps, around)
        self.reference_s += seconds * (candidate is self._original)
        if candidate is self._original and not float64:
            self._checking_s[same] = min(self._checking_s[same], seconds)
        return recorder.record

    def plain(self, *, same_draws: bool, rounding: str = "", seed: int = 0) -> TrainingRecord:
        return self._record(self._original, self._recorder(seed, rounding), same_draws)

    def in_float64(self, *, same_draws: bool) -> TrainingRecord | None:
        context, size = self._context, sum(each.nbytes for each in self._weights)
        free = machine.free_gpu_memory(context.device) if context.on_gpu else machine.free_host_memory()
        fast = context.gpu is not None and context.gpu.takes("float64") and not context.convolutions
        seconds = (
            self._steps
            * context.step_s
            * (_FLOAT64_SLOWDOWN if fast or not context.on_gpu else _WORST_FLOAT64_SLOWDOWN)
        )
        if (
            _FLOAT64_COPIES * size > free
            or seconds > _FLOAT64_SHARE * context.budget_s
            or context.profile.autocasts
            or context.framework
            or context.new_models
            or not context.in_float32
        ):
            return None
        try:
            return self._record(self._original, self._recorder(), same_draws, float64=True)
        except Exception:  # Not every operator has a float64 kernel, and it may not fit after all.
            return None

    @functools.cached_property
    def check(self) -> TrainingCheck:
        if self._short_batch:
            with contextlib.suppress(Exception):  # A loop that stops before its short batch need not cope with one.
                return TrainingCheck(self)
            self._short_batch = False
        return TrainingCheck(self)

    def race(self, old: Candidate, new: Candidate, left_s: float) -> Timing:
        most_s = max(SHORTEST_RACE_S, min(_RACE_SHARE * self._context.budget_s, left_s))
        usual_s, now = min(most_s, max(_RACE_S, _RACE_RUNS * self._original.run_s)), time.perf_counter()
        return _race(old, new, most_s, functools.partial(_settled, now + min(_BRIEF_S, usual_s / 4), now + usual_s))

    def confirm(self, winner: Candidate, budget_s: float) -> Timing:
        return _race(self._original, winner, budget_s, _precise)

    def build(self, recipe: Sequence[Move]) -> tuple[Candidate, Sameness]:
        """Raises ``Rejected``, ``Unfit`` or whatever the code raises."""
        context, check = self._context, self.check
        self._base.reset()
        precision, code = _precision(context, recipe), moves.write(context, recipe)
        candidate = Candidate(self._base, context.workload, self._original.run_s, recipe, code)
        counts = [compiler.cache_counts()]
        counting = dynamo.compile_callbacks(lambda *why: None, lambda *why: counts.append(compiler.cache_counts()))
        try:
            with warnings.catch_warnings(), counting:
                warnings.simplefilter("ignore")
                candidate.set_up()
                began = time.perf_counter()
                exact = self._record(candidate, self._recorder(), True) if check.random else None
                exact_s = time.perf_counter() - began
                recorder = self._recorder()
                first_run_s = candidate.observe(recorder, self._steps)
                if code.graphed and not (status := context.workload.namespace[code.graphed].status).replays:
                    raise Rejected(next(iter(status.reasons), "the step never ran twice in the same way"))
                if recorder.record.overflowed and any(move.scales_loss for move in recipe):
                    raise Rejected("the model overflows in float16, even with a low loss scale", overflowed=True)
                if recorder.record.steps != check.original.steps:
                    raise Rejected(
                        f"it made {units.count(recorder.record.steps, 'step')} in place of {check.original.steps}"
                    )
                # What the check itself takes is no cost of the candidate's, but what only its first run took is.
                own_s = max(0.0, self._checking_s[False] - check.original.steps * self._original.step_s)
                cold_s = max(0.0, exact_s - self._checking_s[True]) if exact else 0.0
                candidate.warm_up(first_run_s + cold_s - own_s, recorder.record.steps)
            sameness = check.compare(exact or recorder.record, precision)
            complaint = _complaint(sameness.measures)
            if exact and not complaint and (code.graphed or any(move.compile_cost for move in recipe)):
                complaint = _complaint(check.compare_own_draws(recorder.record, precision))
            if complaint:
                raise Rejected(complaint)
        except BaseException:
            candidate.release()
            raise
        for move in recipe:
            if move.compile_cost:
                self.cached.setdefault(move.name, _began_from_cache(counts))
        return candidate, sameness
