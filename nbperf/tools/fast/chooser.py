"""What is in use for one kind of call of one module, and the trials that decide it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from nbperf.errors import describe
from nbperf.observe.reachable_code import ReachableCode
from nbperf.observe.usercode import Place, place_of
from nbperf.speedups import domain_errors
from nbperf.speedups.angles import RoundedAngle
from nbperf.speedups.attention import NotFused
from nbperf.speedups.calls import Call, Unfit
from nbperf.speedups.graphs.module_audit import Audited, ModuleAudit
from nbperf.speedups.graphs.module_graph import ModuleGraph
from nbperf.speedups.loss_scaling import LossScale
from nbperf.speedups.recipes import COMPILED, Recipe
from nbperf.tools.fast.call_rate import CallRate
from nbperf.tools.fast.candidates import Candidates
from nbperf.tools.fast.differences import DifferenceWatch, NearCalls, in_solver, near_rows
from nbperf.tools.fast.drift import Drift
from nbperf.tools.fast.graph_store import Changed, GraphStore
from nbperf.tools.fast.ledger import Entries
from nbperf.tools.fast.rounding_noise import RoundingNoise
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.sample import Sample
from nbperf.tools.fast.trials import SENSITIVE, Timing, Trials

GRAPHS = "CUDA graphs"
#: A replay takes the host about this long, so a quicker call gains nothing from one.
_REPLAY_S = 6e-5
#: About what the first trials take, in whole passes.
_GRAPH_COST = 6
#: What a graph, a recipe and 16 bits each have to gain.
_GRAPH_GAIN, _RECIPE_GAIN, _HALF_GAIN = 1.1, 1.05, 1.15
#: A graph is also kept if it is about as fast, and spares the host this long.
_AS_FAST, _FREED_S = 1.03, 0.002
#: Where the host launches for this share of a pass, the GPU waits for it in the forward pass, if not in all.
_LAUNCHING_SHARE = 0.5
#: A shorter call that gains nothing from a graph has nothing else to gain, and is not worth its guard.
_BRIEF_S = 3e-4
#: What is in use is checked again after this long, and then whenever the run's time has doubled.
_FIRST_RECHECK_S = 20.0


def _may_gain_from_graph(eager: Timing) -> bool:
    is_partly_launching = eager.launch_s > max(_FREED_S, _LAUNCHING_SHARE * eager.total_s)
    return eager.total_s >= _REPLAY_S and (is_partly_launching or not eager.gpu_bound)


class Chooser:
    def __init__(
        self,
        entries: Entries,
        shared: RunState,
        rate: CallRate,
        audit: ModuleAudit,
        candidates: Candidates,
        store: GraphStore,
    ) -> None:
        self._entries, self._shared, self._ledger, self._rate = entries, shared, shared.ledger, rate
        self._audit, self._candidates, self.store = audit, candidates, store
        self.recipe, self.scale = Recipe(), LossScale()
        #: Which outputs get a gradient.
        self.wanted: list[bool] = []
        #: A call with its backward pass: as written, under the recipe, and replayed, where that gains.
        self.plain = self.eager = Timing(0.0, 0.0)
        self.replayed_s: float | None = None
        self._handover_s = 0.0
        self.needs_trials, self._may_graph, self._has_tried_graph = True, True, False
        #: Whether less work for the GPU could show. Not where only the host can launch it, and cannot keep up.
        self._gpu_matters = False
        self._sample: Sample | None = None
        self._put_off: set[str] = set()
        self._recheck_s = _FIRST_RECHECK_S
        self._drift, self._is_in_doubt = Drift(), False
        #: Whether the module has a sine that no check has reached.
        self.has_other_angles = False
        #: Why the loop needs all digits.
        self._needs_digits = ""
        self._differences, self._noise = DifferenceWatch(shared), RoundingNoise(shared)

    def release(self) -> None:
        self.store.clear()
        self._candidates.release()
        self.needs_trials |= bool(self.recipe.attention or self.recipe.compiled) or not self._has_tried_graph
        self.recipe, self._sample = self.recipe.anew(), None

    @property
    def has_nothing(self) -> bool:
        """Whether nothing gains, and nothing is left to try."""
        return not (self.needs_trials or self._candidates or self.recipe or self.replayed_s or self._gpu_matters)

    @property
    def is_too_brief(self) -> bool:
        return not (self.needs_trials or self.recipe or self.has_graphs) and self.plain.total_s < _BRIEF_S

    def want(self, outputs: list[bool]) -> None:
        self.wanted = [a or b for a, b in itertools.zip_longest(self.wanted, outputs, fillvalue=False)]

    @property
    def has_graphs(self) -> bool:
        return self.replayed_s is not None

    @property
    def now_s(self) -> float:
        return self.replayed_s or min(self.plain.total_s, self.eager.total_s)

    @property
    def without_s(self) -> float:
        """What the call would take without fast, which also spares the backward pass a change of thread."""
        return self.plain.total_s + self._handover_s

    def stop_graphs(self, reason: str, place: Place | None = None) -> None:
        self.store.clear()
        self._may_graph, self.replayed_s = False, None
        self._entries.decline(GRAPHS, reason, place)

    def _cannot_replay(self, recipe: Recipe, reason: str, place: Place | None = None) -> None:
        if recipe == self.recipe or not self.has_graphs:
            self.stop_graphs(reason, place)
        else:  # The graphs that are in use stay.
            self._entries.decline(recipe.riskiest[0], reason, place)

    def drop_recipe(self, reason: str) -> None:
        for name in self.recipe.names:
            self._entries.decline(name, reason)
        self.store.forget_graphs()
        self.recipe, self.eager, self.replayed_s, self.needs_trials = Recipe(), self.plain, None, True

    @contextlib.contextmanager
    def recording(self, recipe: Recipe) -> Iterator[None]:
        try:
            yield
        except (Changed, Unfit):
            raise
        except Exception as error:
            self._cannot_replay(recipe, f"recording them failed ({describe(error, 160)})", place_of(error))

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, Unfit) else f"it failed ({describe(error, 120)})"
            self._entries.decline(COMPILED, why)

    def worth_recording(self, shape: Hashable, audited: Audited) -> bool:
        assert self.replayed_s is not None
        if self.store and self._candidates.may_pay(self.plain.total_s, self.now_s):  # Its graphs would replace them.
            return False
        to_come = self._rate.calls_left * self.store.shape_counts.share_to_come(shape)
        saving_s, cost_s = min(self.plain.total_s, self.eager.total_s) - self.replayed_s, self.store.recording_s
        if (1 + to_come) * saving_s < 1.5 * cost_s or not to_come or not self.store.can_record:
            return False
        return self._rate.affords(cost_s) and self._make_room(audited, self.eager)

    def _make_room(self, audited: Audited, eager: Timing) -> bool:
        if fits := self._shared.memory.has_room(audited.device, eager.bytes, self.plain.bytes):
            self._shared.memory.make_room(audited.device, eager.bytes)
        return fits

    @property
    def _is_worth_compiling(self) -> bool:
        is_settled = not self.recipe.compiled and not self._candidates and self._gpu_matters
        return is_settled and self._candidates.is_worth_compiling(self.now_s)

    def _doubt(self) -> None:
        self._is_in_doubt = self.needs_trials = True
        self._sample = None

    def _keep_digits(self, reason: str) -> None:
        self._needs_digits = self._needs_digits or reason
        if self.recipe.rounds:
            self._candidates.fall_back(self.recipe)
            self.drop_recipe(reason)

    def note_loop(self, call: Call, near: NearCalls) -> None:
        """Before any call."""
        if self._needs_digits or self._shared.exact:
            return
        self._differences.note(call, near, self._keep_digits, rounds=self.recipe.rounds)
        if self._sample and (why := domain_errors.reason(self._sample.use.at_edge)):
            self._shared.at_edge[call.module] = why
        if reason := self._shared.at_edge.get(call.module):
            self._keep_digits(reason)
        elif self._noise.is_too_much:
            self._keep_digits("rounding would make up too much of the loss")
        elif (self.recipe.rounds or self._sample) and in_solver():
            self._keep_digits("a solver such as L-BFGS needs all digits")

    def _checked(self, trials: Trials) -> None:
        self._drift.checked(trials.sample.call)
        self.has_other_angles |= trials.has_other_angles
        if self.recipe.rounds:
            self._differences.look_again()
            self._noise.look_again()

    def note_call(self, call: Call, audited: Audited) -> bool:
        """Returns whether it has to run as written, since nothing vouches for the precision yet."""
        if self.recipe.rounds and not self._is_in_doubt and self._drift.is_longer(call):
            if self.recipe.compiled:  # It would take a sample of its own size alone.
                self.release()
            self._doubt()
        if self._is_in_doubt or (self._differences.is_at_new_site and self.recipe.rounds):
            return True
        if self.recipe.rounds:
            self._noise.before(call, audited)
        return False

    def note_result(self, value: Any) -> None:
        self._noise.after(value)
        if self.recipe.dtype and not self._is_in_doubt and self._drift.has_offset(value):
            self._doubt()

    def new_sample(self, call: Call) -> Sample | None:
        if self._ledger.elapsed_s > self._recheck_s:
            self.needs_trials, self._recheck_s = True, 2 * self._ledger.elapsed_s
            self._candidates.try_again(self.recipe)
        if self._sample is not None:
            return None
        if self.needs_trials:
            is_wanted = self.recipe.compiled is None or self.recipe.compiled.takes(call)
        else:
            is_wanted = self._candidates.takes(call) or (self._is_worth_compiling and self._rate.repeats_shape)
        may_round = not (self._shared.exact or self._needs_digits)
        self._sample = Sample(call, self._rate.calls, self._shared, may_round=may_round) if is_wanted else None
        return self._sample

    def run_trials(self, audited: Audited, forward_s: float) -> None:
        """Those that are due. ``forward_s`` is the host's time for a forward pass."""
        if self.recipe.scales and self.scale.has_failed:
            self.drop_recipe("its gradients were not finite")
        if self._candidates.has_compiled:
            with self._rate.spending(), self._compiling():
                self._candidates.load_compiled()
        if (sample := self._sample) is None or not sample.is_complete(self._rate.calls):
            return
        if self.needs_trials:
            due = self._is_in_doubt or self._rate.affords(_GRAPH_COST * min(self._rate.period_s, 3 * forward_s))
        else:
            due = not self._candidates or self._candidates.is_due(self.plain.total_s, self.now_s)
        if not due:
            return
        with self._rate.spending():
            trials = Trials(sample, audited, self.scale)
            if not sample.is_finite:
                self._sample = None
            elif self.needs_trials:
                self._try_what_is_in_use(trials, audited)
            elif self._candidates and not self._candidates.takes(sample.call):
                self._sample = None
            elif self._candidates:
                self._try_candidate(trials, self._candidates.take(audited), audited)
            else:
                with self._compiling():
                    self._candidates.compile(self.recipe, sample.call, self._audit, self.wanted)
            if self._sample and not (self._candidates or self._has_tried_graph):
                self._use(trials, self.recipe, self.eager, self._try_graph(trials, self.recipe, self.eager, audited))
        if not (self.needs_trials or self._candidates):
            self._sample = None

    def _time_with_handover(self, trials: Trials) -> float:
        if self.plain.gpu_lags or not trials.sample.gradients:
            return 0.0
        self._shared.hands_over = True
        try:
            return trials.timing(Recipe(), least=2).total_s  # The first may have to start that thread.
        finally:
            self._shared.hands_over = False

    def _try_what_is_in_use(self, trials: Trials, audited: Audited) -> None:
        first = not self.plain.total_s
        self.want(trials.sample.wanted)
        if not first:  # No audit has seen the lines that this batch leads to.
            trials.outcome(Recipe())
        self.plain = self.eager = trials.timing(Recipe())
        if first:
            self._handover_s = max(0.0, self._time_with_handover(trials) - self.plain.total_s)
        self._gpu_matters |= self.plain.gpu_lags
        if self.recipe.rounds and (why := trials.domain_error()):
            self._keep_digits(why)
        try:
            why = trials.recipe_disagreement(self.recipe) if self.recipe else ""
        except RoundedAngle as error:  # On a line that has not run before.
            why = str(error)
        if why:
            self.drop_recipe(why)
        self._checked(trials)
        self._is_in_doubt = False
        self.eager = trials.timing(self.recipe) if self.recipe else self.plain
        candidates, plain_s = self._candidates, self.plain.total_s
        if first:
            candidates.propose(trials.sample.call, audited)
            self._gpu_matters |= candidates.is_promising
        # Where the GPU lags, a graph gains only once a recipe has lessened the GPU's work.
        if not (first and self._gpu_matters and candidates.is_due(plain_s, plain_s)):
            self._use(trials, self.recipe, self.eager, self._try_graph(trials, self.recipe, self.eager, audited))
        self.needs_trials = False
        if first:
            candidates.expect(float("inf") if self.plain.gpu_lags else self.replayed_s or 0.0)
        if not self._gpu_matters:
            candidates.clear()

    def _try_graph(
        self, trials: Trials, recipe: Recipe, eager: Timing, audited: Audited
    ) -> tuple[ModuleGraph, float] | None:
        self._has_tried_graph = True
        in_use = self.store.free_graph(trials.sample.call.shape()) if recipe is self.recipe else None
        in_use = in_use if in_use and list(in_use.wanted) == self.wanted else None
        if not (self._may_graph and (in_use or self.store.can_record)) or not _may_gain_from_graph(eager):
            return None
        if in_use is None and not self._make_room(audited, eager):
            self._entries.decline(GRAPHS, "they would take too much of the GPU's memory")
            return None
        with self.recording(recipe):
            try:
                graph = in_use or self.store.record(trials.sample.call, self._audit, recipe, self.wanted)
            except Changed as changed:
                raise Unfit(f"it changes {changed}, which a replay would not") from None

            def replay(call: Call) -> Any:
                return audited.guard.holds() and graph(call)

            if why := trials.graph_disagreement(recipe, replay):
                self._cannot_replay(recipe, f"in a replay {why}")
                return None
            replayed, self._gpu_matters = trials.timing(recipe, replay), True
            # Where the GPU takes as long either way, the host is free sooner for the rest of the step.
            frees_host = eager.launch_s - replayed.launch_s > _FREED_S and replayed.total_s < _AS_FAST * eager.total_s
            gains = frees_host or replayed.total_s * _GRAPH_GAIN < eager.total_s
            return (graph, replayed.total_s) if gains else None
        return None

    def _use(self, trials: Trials, recipe: Recipe, eager: Timing, replayed: tuple[ModuleGraph, float] | None) -> None:
        if recipe != self.recipe or replayed is None:
            self.store.forget_graphs()
        self.recipe, self.eager, self.replayed_s = recipe, eager, replayed[1] if replayed else None
        if replayed:
            self.store.add(trials.sample.call.shape(), replayed[0])
        for name in recipe.names + [GRAPHS] * bool(replayed):
            self._entries.apply(name)

    def _why_all_digits(self, trials: Trials) -> str:
        """Without gradients to follow, the loop's names and the batch have to tell what becomes of the outputs."""
        if not trials.sample.gradients:
            named = domain_errors.NAMES & ReachableCode(running=self._ledger.running()).words
            if why := domain_errors.reason(named) or near_rows(trials.sample.call):
                return why
        return trials.domain_error()

    def _try_candidate(self, trials: Trials, recipe: Recipe, audited: Audited) -> None:
        name, part = recipe.riskiest
        decline = functools.partial(self._entries.decline, name)
        if recipe.rounds:
            self._needs_digits = self._needs_digits or self._why_all_digits(trials)
        if recipe.rounds and self._needs_digits:
            self._candidates.fall_back(recipe)
            return self._entries.decline(recipe.names[0], self._needs_digits)
        try:
            why = trials.too_sensitive(recipe) if self._candidates.loads(recipe) else ""
            why = why or trials.recipe_disagreement(recipe)
            eager = self.eager if why else trials.timing(recipe)
        except RoundedAngle as error:
            self._candidates.fall_back(recipe)
            return self._entries.decline(recipe.names[0], str(error), error.place or place_of(error))
        except Exception as error:
            if why := str(error) if isinstance(error, NotFused) else f"it failed ({describe(error, 120)})":
                decline(why, place_of(error))
            return self._candidates.retry_without(recipe, part) if part else None
        if why and part == "attention" and why != SENSITIVE:
            return self._candidates.retry_without(recipe, part)
        if why:
            self._candidates.put_off(recipe)
            self._put_off.add(name := COMPILED if recipe.compiled else recipe.names[0])
            return self._entries.decline(name, why)
        self._shared.history.kernels_loaded |= recipe.dtype is not None
        replayed = self._try_graph(trials, recipe, eager, audited)
        gain, is_half = self.now_s / (replayed[1] if replayed else eager.total_s), recipe.dtype != self.recipe.dtype
        if gain >= (_HALF_GAIN if is_half else _RECIPE_GAIN):
            self._use(trials, recipe, eager, replayed)
            self._candidates.accept(recipe)
            self._checked(trials)
            for name in self._put_off.intersection(recipe.names):
                self._entries.take_back(name)
        elif recipe.compiled:
            decline("it gained too little")
        elif is_half:
            self._entries.decline(recipe.names[0], "it gained too little to be worth its rounding")
        return None
