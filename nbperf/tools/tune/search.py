"""Choosing which recipes to try, within a budget."""

from __future__ import annotations

import contextlib
import gc
import math
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nbperf.measure import stats
from nbperf.observe.usercode import is_user_file
from nbperf.report import units
from nbperf.report.progress import Progress
from nbperf.speedups.failures import Failure
from nbperf.tools.tune.candidate import Candidate
from nbperf.tools.tune.data import Gain, Sameness, Trial, is_unclear
from nbperf.tools.tune.moves import COMPILE, GRAPH, Move
from nbperf.tools.tune.syntax import Unfit
from nbperf.tools.tune.trial import Rejected, Timing, TrialRunner
from nbperf.tools.tune.whole_cell import CellTime

#: A move must gain this much to be worth its line of code.
_WORTH = 1.01
#: And bfloat16 this much, in a model that amplifies its rounding: such a model learns measurably slower with it.
_WORTH_ROUNDING = 1.15
#: The share by which a compile may well take longer than expected.
_OVERRUN = 0.6
_AND = " + "
#: How long a candidate below this speed-up took says nothing of the next one.
_FAR_SLOWER = 0.5


@dataclass
class Best:
    candidate: Candidate
    sameness: Sameness | None = None
    #: Against the original, as the product of the trials that led here.
    speedup: stats.Speedup = field(default_factory=lambda: stats.Speedup(1.0, 1.0, 1.0))


def _names(moves: Sequence[Move]) -> tuple[str, ...]:
    return tuple(move.name for move in moves)


def reason_of(error: Exception) -> str:
    lines = [
        each.line for each in traceback.extract_tb(error.__traceback__) if each.line and is_user_file(each.filename)
    ]
    reason = Failure.of(error).reason()
    return f"{reason.rstrip('.')}, at `{lines[-1]}`" if lines else reason


class Search:
    """``compile_s`` is what a default compile is expected to take, and no trial starts that would pass ``deadline``.

    One that took longer than expected has ``grace_s`` more to be timed in, or all its time would be lost.
    Where the ``cell``'s length is known, a move has to earn its one-time cost back within one run of it.
    """

    def __init__(
        self,
        runner: TrialRunner,
        original: Candidate,
        offered: Sequence[Move],
        *,
        deadline: float,
        compile_s: float,
        progress: Progress,
        grace_s: float = 0.0,
        cell: CellTime | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.best = Best(original)
        self.trials = [Trial((), (move.name,), (), "skipped", move.obstacle) for move in offered if move.obstacle]
        self.gains: dict[str, Gain] = {}
        self._runner, self._original, self._progress, self._clock = runner, original, progress, clock
        self._offered = {move.name: move for move in offered if not move.obstacle}
        self._deadline, self._compile_s, self._trial_s = deadline, compile_s, runner.first_trial_s
        self._grace_s, self._cell = grace_s, cell
        #: The recipes that have been the best, in order.
        self.kept: list[tuple[Move, ...]] = []
        #: Moves that train the same and gained nothing yet.
        self._parked: list[Move] = []
        self._graph_takes_compiled = True
        self._tried: set[tuple[str, ...]] = set()
        self._introduced: dict[str, Trial] = {}
        self._began = clock()

    @property
    def one_time_s(self) -> float:
        return self._one_time_of(self.best.candidate)

    def _one_time_of(self, candidate: Candidate) -> float:
        """Caches make a move's later trials cheaper than its first. Each trial has paid for all its cheap moves."""
        firsts = {True: [0.0], False: [0.0]}
        for move in candidate.moves:
            trial = self._introduced.get(move.name)
            firsts[bool(move.compile_cost)].append((trial.one_time_s or 0.0) if trial else 0.0)
        return max(candidate.one_time_s, max(firsts[True]) + max(firsts[False]))

    def run(self) -> None:
        ordered = sorted(self._offered.values(), key=lambda move: -move.stake)
        for move in ordered:
            if not move.compile_cost:
                self._add([move])
        self._add([move for move in self._parked if move.slot != "threads"])
        compiles = [move for move in ordered if move.compile_cost]
        # A doubtful bfloat16 goes first, while TF32 is still there to stand in for it.
        unproven = sorted(self.best.candidate.moves, key=self._in_doubt, reverse=True)
        while unproven and (self._owes_proof(unproven[0]) or not (compiles and self._would_crowd_out(compiles[0]))):
            self._drop(unproven.pop(0))
        for move in compiles:
            self._compile(move)
        for move in unproven:
            compiled = any(each.compile_cost for each in self.best.candidate.moves)
            self._drop(move, expected_s=compiled * self._compile_s * (0.3 if move.name == GRAPH else 1))

    def _expected_s(self, move: Move) -> float:
        return max(move.least_s, self._compile_s * move.compile_cost)

    def _would_crowd_out(self, move: Move) -> bool:
        """Whether a compile fits now, and might not after one more trial. Dropping a move only tidies the code."""
        expected_s = self._expected_s(move)
        spare_s = self._deadline - self._clock() - self._trial_s - expected_s
        return 0 <= spare_s < 2 * self._trial_s + _OVERRUN * expected_s

    def _compile(self, move: Move) -> None:
        """A graph that gained nothing while the GPU was the limit may pay once that work is less."""
        graph = [each for each in self._parked if each.name == GRAPH and self._graph_takes_compiled]
        if (
            GRAPH in move.excludes
            and self._graph_takes_compiled
            and (graph or GRAPH in _names(self.best.candidate.moves))
        ):
            return  # A graph of the whole step does all that the compiler's own would.
        began = self._clock()
        trial = self._add([move, *graph], expected_s=self._expected_s(move))
        if trial is not None and trial.status == "failed" and not trial.one_time_s and move.name == COMPILE:
            self._offered = {name: each for name, each in self._offered.items() if not each.compile_cost}
        if trial is not None and trial.status != "skipped" and move.compile_cost == 1:
            self._compile_s = max(0.5 * self._compile_s, self._clock() - began - self._trial_s)
        if trial is not None and trial.status == "rejected" and GRAPH in trial.moves:
            self._graph_takes_compiled = False
            self._add([move], expected_s=0.3 * self._compile_s)
        if trial is not None and trial.status == "kept" and graph:
            self._drop(self._offered[GRAPH], expected_s=0.3 * self._compile_s)

    def _add(self, new: Sequence[Move], expected_s: float = 0.0) -> Trial | None:
        if any(move.name not in self._offered for move in new):
            return None
        new = [*new, *(self._offered[name] for move in new for name in move.needs if name in self._offered)]
        slots = {move.slot for move in new if move.slot}
        chosen = {
            move.name: move for move in (*(each for each in self.best.candidate.moves if each.slot not in slots), *new)
        }
        if not self._graph_takes_compiled:
            chosen.pop(GRAPH, None)
        recipe = [chosen[name] for name in self._offered if name in chosen]
        untimed = any(move.untimed for move in new)
        return self._try(recipe, expected_s, lambda result: untimed or (result.ratio >= _WORTH and result.low > 1))

    def _drop(self, move: Move, expected_s: float = 0.0) -> None:
        held = self.best.candidate.moves
        needed = move.untimed or any(move.name in each.needs for each in held)
        if move.name not in _names(held) or needed:
            return
        rest = [each for each in held if each.name != move.name]
        if self._in_doubt(move):
            self._drop_rounding(rest, expected_s)
        elif rest:
            self._try(rest, expected_s, lambda result: result.ratio > 1 / _WORTH)

    def _in_doubt(self, move: Move) -> bool:
        check = self.best.sameness
        return move.precision == "bfloat16" and check is not None and check.amplifies_rounding

    def _owes_proof(self, move: Move) -> bool:
        """Whether it is in doubt, and has not gained enough by itself. That trial is worth more than a compile."""
        gain = self.gains.get(move.name)
        return self._in_doubt(move) and not (gain and gain.move == move.name and gain.speedup >= _WORTH_ROUNDING)

    def _drop_rounding(self, rest: list[Move], expected_s: float) -> None:
        """The rest may have lost to this recipe before, but by less than is asked now."""
        self._tried.discard(_names(rest))
        if rest:
            trial = self._try(rest, expected_s, lambda result: result.ratio > 1 / _WORTH_ROUNDING)
        else:
            trial = self._back_to_original() if self.best.speedup.ratio < _WORTH_ROUNDING else None
        if trial is not None and trial.status == "kept" and trial.speedup and trial.speedup <= 1 / _WORTH:
            why = f"it gains only {1 / trial.speedup - 1:.0%}, and its rounding changes this model's gradients a lot"
            self.trials[-1] = msgspec.structs.replace(trial, reason=why)

    def _back_to_original(self) -> Trial:
        """Needs no timing: the trials that led here say what it loses."""
        best, self.best = self.best, Best(self._original)
        best.candidate.release()
        loss = 1 / best.speedup.high, 1 / best.speedup.low
        trial = Trial((), (), _names(best.candidate.moves), "kept", "", None, 1 / best.speedup.ratio, loss)
        self.trials.append(trial)
        return trial

    def _try(self, recipe: list[Move], expected_s: float, keeps: Callable[[stats.Speedup], bool]) -> Trial | None:
        names, held = _names(recipe), _names(self.best.candidate.moves)
        added, dropped = tuple(n for n in names if n not in held), tuple(n for n in held if n not in names)
        if names in self._tried or names == held:
            return None
        began = self._clock()
        cell_s = self._cell.seconds / self.best.speedup.ratio if self._cell else math.inf
        if added and expected_s > cell_s:
            why = f"compiling takes about {units.seconds(expected_s)}, and the whole cell {units.seconds(cell_s)}"
            trial = Trial(names, added, dropped, "skipped", why)
        elif began + self._trial_s + expected_s > self._deadline:
            needs = f"it would take about {units.seconds(self._trial_s + expected_s)}, and "
            trial = Trial(
                names,
                added,
                dropped,
                "skipped",
                f"{needs}the budget had {units.seconds(max(0.0, self._deadline - began))} left",
            )
        else:
            self._tried.add(names)
            done = (began - self._began) / max(1e-9, self._deadline - self._began)
            self._progress(f"Trying {units.listing(added)}" if added else f"Trying without {dropped[0]}", done)
            reference_s = self._runner.reference_s
            trial = self._run_trial(recipe, Trial(names, added, dropped, "failed"), keeps)
            gc.collect()
            if not expected_s and (trial.speedup or 1.0) > _FAR_SLOWER:
                own_s = self._clock() - began - (self._runner.reference_s - reference_s)
                self._trial_s = (self._trial_s + own_s) / 2 if len(self._tried) > 1 else own_s
        if added or trial.status != "skipped":
            self.trials.append(trial)
        return trial

    def _run_trial(self, recipe: list[Move], blank: Trial, keeps: Callable[[stats.Speedup], bool]) -> Trial:
        def ended(**fields: Any) -> Trial:
            return Trial(blank.moves, blank.added, blank.dropped, **fields)

        try:
            candidate, sameness = self._runner.build(recipe)
        except Rejected as why:
            lower = next((move.fallback for move in recipe if move.fallback), None)
            if why.overflowed and lower is not None:
                self._offered[lower.name] = lower
                return self._run_trial([lower if move.name == lower.name else move for move in recipe], blank, keeps)
            return ended(status="rejected", reason=str(why))
        except Unfit as why:
            return ended(status="skipped", reason=str(why))
        except Exception as error:
            return ended(status="failed", reason=reason_of(error))
        try:
            timing = self._runner.race(self.best.candidate, candidate, self._deadline + self._grace_s - self._clock())
        except BaseException as error:
            candidate.release()
            if not isinstance(error, Exception):
                raise
            return ended(status="failed", reason=Failure.of(error).reason(), one_time_s=candidate.one_time_s)
        result = timing.speedup
        trial = ended(
            status="kept" if keeps(result) else "unclear" if is_unclear(result.low, result.high) else "no gain",
            median_s=timing.new_s,
            speedup=result.ratio,
            speedup_interval=(result.low, result.high),
            one_time_s=candidate.one_time_s,
            samples=timing.samples,
        )
        for name in trial.added:
            self._introduced.setdefault(name, trial)
        if trial.status == "kept" and trial.added and (loss := self._why_it_loses(candidate, timing)):
            trial = msgspec.structs.replace(trial, status="no gain", reason=loss)
        self._learn(trial, recipe, result)
        if trial.status == "kept":
            old, so_far = self.best.candidate, self.best.speedup
            total = stats.Speedup(so_far.ratio * result.ratio, so_far.low * result.low, so_far.high * result.high)
            self.best, candidate = Best(candidate, sameness, total), old
            self.kept.append(tuple(recipe))
        if candidate is not self._original:
            candidate.release()
        return trial

    def _why_it_loses(self, candidate: Candidate, timing: Timing) -> str:
        if self._cell is None or any(move.untimed for move in candidate.moves):
            return ""
        cost_s = self._one_time_of(candidate) - self.one_time_s
        saving_s = self._cell.steps * (timing.old_s - timing.new_s)
        amounts = f"it costs {units.seconds(cost_s)} once, and saves {units.seconds(saving_s)}"
        return f"{amounts} in the cell's {units.count(self._cell.steps, 'step')}" * (cost_s > saving_s)

    def give_up_best(self, why: str) -> bool:
        """Go back to the last best without its newest move. Returns whether that is another than the original."""
        best, self.best = self.best.candidate, Best(self._original)
        best.release()
        in_order = list(dict.fromkeys(name for recipe in self.kept for name in _names(recipe)))
        newest = max(best.names, key=in_order.index)
        self.kept = [recipe for recipe in self.kept if newest not in _names(recipe)]
        earlier = _names(self.kept[-1]) if self.kept else ()
        self.trials.append(Trial(best.names, tuple(n for n in best.names if n not in earlier), (), "rejected", why))
        if self.kept:
            with contextlib.suppress(Exception):
                self.best = Best(*self._runner.build(self.kept[-1]))
        return self.best.candidate is not self._original

    def _learn(self, trial: Trial, recipe: list[Move], result: stats.Speedup) -> None:
        new = [move for move in recipe if move.name in trial.added]
        self._parked = [move for move in self._parked if move.name not in trial.added]
        if trial.status != "kept":
            self._parked += (move for move in new if not move.compile_cost)
        if not new and trial.status == "kept":
            self._parked += (self._offered[name] for name in trial.dropped)
            self._forget_gain(trial.dropped[0])
        elif not new:
            self.gains[trial.dropped[0]] = Gain(trial.dropped[0], 1 / result.ratio, (1 / result.high, 1 / result.low))
        elif trial.status == "kept":
            # A move that replaces another has that one's gain too.
            before = next((self.gains[name] for name in trial.dropped if name in self.gains), Gain("", 1.0, (1.0, 1.0)))
            low, high = before.speedup_interval
            gain = Gain(_AND.join(trial.added), before.speedup * result.ratio, (low * result.low, high * result.high))
            self.gains.update(dict.fromkeys(trial.added, gain))

    def _forget_gain(self, name: str) -> None:
        """The move adds nothing, so what it gained together with others is theirs."""
        self.gains = {
            key: Gain(
                _AND.join(each for each in gain.move.split(_AND) if each != name), gain.speedup, gain.speedup_interval
            )
            for key, gain in self.gains.items()
            if key != name
        }
