"""One step: a graph for the tensor work around its backward pass, where that beats the modules' own graphs."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter as clock
from typing import Any, Protocol

import torch

from nbperf._compat import autograd, optim
from nbperf._compat.autograd import memory_of
from nbperf.errors import describe
from nbperf.hardware import machine
from nbperf.observe.usercode import Place, place_of, variables_of
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs.graph import is_input, modes_now
from nbperf.speedups.graphs.statements import Statements
from nbperf.speedups.graphs.step_audit import StepAudit
from nbperf.speedups.graphs.step_graph import Pass, StepGraph
from nbperf.speedups.guard.call_trace import CallTrace, Strayed
from nbperf.speedups.guard.saved_values import is_plain
from nbperf.tools.fast.ledger import MODELS
from nbperf.tools.fast.modules import ModuleDoor
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.step_trials import StepTrials

STEP_GRAPH, BRANCHES = "step graph", "kernels side by side"
#: So many passes run as they are. More do where the modules' own speed-ups are to show what they gain first.
_WATCHED, _WATCHED_WITH_MODULES = 4, 30
#: A replay takes the host about this long, and has to gain this much.
_REPLAY_S, _GAIN = 1e-4, 1.2
#: About what the audits, the recording and its check take: at least, and in passes as written.
_SET_UP_S, _SET_UP_PASSES = 0.02, 30
#: The GPU sets the pace where it needs this share of a pass's time after the host is done, in so many passes.
_MOST_WAIT, _MOST_WAITS = 0.25, 3
#: Asking an idle GPU can take this long.
_ASKING_S = 1e-4
_MOST_GRAPHS, _MOST_KEYS, _MOST_CHURN, _FEWEST_REPLAYS = 4, 256, 3, 50
#: A shape gets a graph once it has made up this share of the passes.
_LEAST_SHARE = 0.2
#: Two parts are tried singly once so many more of their passes have run as written than have been replayed.
_MOST_UNSERVED = 12


class Door(Protocol):
    """What a step needs of the run."""

    shared: RunState
    modules: ModuleDoor
    on_pass: Callable[[int], None]

    def admits(self) -> bool: ...


class Step:
    """What the switch before some statements asks. The user's code holds it as a constant."""

    def __init__(self, statements: Statements, door: Door) -> None:
        self.is_on = True
        self._statements, self._door, self._ledger = statements, door, door.shared.ledger
        self._name = f"line {statements.place[1]}" if statements.at_top else f"{statements.place[2]}()"
        self._audit, self._trials, self._has_branched = StepAudit(), StepTrials(door.shared), False
        self._graphs: dict[Hashable, StepGraph] = {}
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        self._last: list[weakref.ref[torch.Tensor] | None] = []
        self._others: object = None
        self._results: list[Any] = []
        self._began: tuple[float, float, int] | None = None
        self._live: collections.deque[float] = collections.deque(maxlen=5)
        self._plain: collections.deque[float] = collections.deque(maxlen=_WATCHED_WITH_MODULES)
        self._passes = self._planned = self._replays = self._churn = self._calls = self._waits = 0
        self._spent_s = self._plain_s = self._replay_s = self._first_s = 0.0
        self._update_s = self._plain_update_s = 0.0
        self._unserved = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return types.SimpleNamespace, (), {"is_on": False}

    def release(self) -> None:
        self._graphs.clear()
        self._audit.forget()

    def stop(self, reason: str = "", place: Place | None = None) -> None:
        self.is_on, self._audit, self._graphs = False, StepAudit(), {}
        self._ledger.wasted_s += self._spent_s * (not self._replay_s)
        # Where the modules have their own graphs, little is lost. Two parts go on as steps of their own.
        is_loss = self._replay_s or not (self._calls and self._door.modules.has_graphs)
        if reason and is_loss and not self._statements.update:
            for name in self._speed_ups:
                self._ledger.decline(name, self._name, reason, place or self._statements.place)

    @property
    def _speed_ups(self) -> list[str]:
        return [STEP_GRAPH] + [BRANCHES] * self._has_branched

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def results(self) -> list[Any]:
        results, self._results = self._results, []
        return results

    # Passes that run where they stand.

    def ended(self) -> None:
        self._door.shared.hands_over = False
        if self._began is None or self._plain_s:
            return
        (began, plain, calls), self._began = self._began, None
        self._live.append(clock() - self._ledger.spent_s - began)
        self._plain.append(self._ledger.plain_clock() - plain)
        self._calls, shared = self._ledger.calls - calls, self._door.shared
        if self._passes >= (_WATCHED_WITH_MODULES if self._calls and not shared.second_derivatives else _WATCHED):
            self._decide(min(self._live), statistics.median_low(self._plain))

    @property
    def _passes_left(self) -> int:
        return max(self._planned - self._passes, self._passes)

    def _decide(self, live_s: float, plain_s: float) -> None:
        self._planned = self._planned or self._ledger.planned()[0]
        left, cost_s = self._passes_left, _SET_UP_S + _SET_UP_PASSES * plain_s
        horizon_s = (clock() - self._first_s - self._ledger.spent_s) * (1 + left / self._passes)
        if live_s < 2 * _REPLAY_S or (self._calls and self._door.shared.shapes_vary):
            self.stop()
        elif left * live_s / 2 > cost_s and self._ledger.affords(cost_s, horizon_s, unsure=True):
            launched = clock()
            machine.synchronize()
            if clock() - launched < _ASKING_S + _MOST_WAIT * live_s:
                self._plain_s = plain_s
                return
            self._waits += 1
            if self._waits == _MOST_WAITS:
                self.stop()

    # Passes that are made here.

    def takes(self) -> bool:
        """Whether the pass has been made. At the top level, its variables are set by then."""
        self._began = None
        if not self._door.admits():
            return False
        self._passes += 1
        self._unserved += bool(self._plain_s and self._statements.update)
        if self._unserved > _MOST_UNSERVED:
            self.stop()
            return False
        self._first_s = self._first_s or clock() - self._ledger.spent_s
        one = self._this_pass(sys._getframe(1)) if self._plain_s else None
        if one is None:
            # Under second derivatives no module times its backward pass as written, so the first passes have to.
            self._door.shared.hands_over = self._door.shared.second_derivatives and self._passes <= _WATCHED
            self._began = clock() - self._ledger.spent_s, self._ledger.plain_clock(), self._ledger.calls
            return False
        try:
            graph = self._prepare(one)
        except (Exception, Strayed) as error:
            self._fail(error)
            return False
        if graph is not None:
            results = graph(one)
            self._replays, self._unserved = self._replays + 1, max(0, self._unserved - 2)
            self._ledger.saved_s[MODELS] += self._plain_s - self._replay_s - self._plain_update_s
            self._ledger.backwards += self._audit.backward_passes
        elif self.is_on and self._audit.guard is None and CallTrace.is_possible():
            results = self._run_audited(one)
        else:
            return False
        self._door.on_pass(self._calls)
        if self._statements.at_top:
            one.names.update(results)
        else:
            self._results = [results[name] for name in self._statements.bound]
        return True

    def _this_pass(self, frame: types.FrameType) -> Pass | None:
        statements = self._statements
        variables = frame.f_locals if statements.at_top else variables_of(frame)
        in_place = statements.at_top == (variables is frame.f_globals)
        found = statements.values(frame.f_globals, variables) if in_place else None
        fits, (values, update) = found is not None, found or ([], None)
        if update and not optim.only_updates(update[0]):
            self.stop()
            return None
        last, self._last = (
            self._last,
            [weakref.ref(each) if isinstance(each, torch.Tensor) else None for each in values],
        )
        if not fits or len(last) != len(values):
            return None
        places = [
            place
            for place, (each, before) in enumerate(zip(values, last, strict=True))
            if isinstance(each, torch.Tensor) and (before is None or before() is not each)
        ]
        return Pass(self._statements, frame.f_globals, values, places, functools.partial(self._update, update))

    def _update(self, update: Any) -> None:
        self._door.on_pass(0)
        (optimizer, step), began, plain = update, clock(), self._ledger.plain_clock()
        step(optimizer)
        self._update_s, self._plain_update_s = clock() - began, self._ledger.plain_clock() - plain

    def _fail(self, error: BaseException) -> None:
        place = place_of(error)
        if isinstance(error, Strayed):
            self._invalidate("it runs other lines from time to time")
        else:
            self.stop(str(error) if isinstance(error, Unfit) else f"recording failed ({describe(error, 160)})", place)

    def _invalidate(self, reason: str) -> None:
        self._churn, self._replays = 0 if self._replays >= _FEWEST_REPLAYS else self._churn + 1, 0
        self.release()
        if self._churn >= _MOST_CHURN:
            self.stop(reason)

    @contextlib.contextmanager
    def _spending(self) -> Iterator[None]:
        before, modules = self._ledger.spent_s, self._door.modules
        modules.closed = True
        try:
            with self._ledger.spending():
                yield
        finally:
            modules.closed = False
        self._spent_s += self._ledger.spent_s - before

    def _run_audited(self, one: Pass) -> dict[str, Any]:
        with self._spending():
            results = self._audit.run(one)
        self._ledger.spent_s -= self._plain_s
        if self._audit.obstacle:
            self.stop(*self._audit.obstacle)
        return results

    def _prepare(self, one: Pass) -> StepGraph | None:
        """Do what is due before a pass, which leaves no trace. Returns the graph that can make it."""
        inputs = one.inputs
        for each in inputs:
            if not (type(each) is torch.Tensor and is_input(each) and each.is_leaf and each.grad is None):
                raise Unfit("")
            # An update between two parts would not find the gradient that a replay gives the input's copy.
            if vars(each) or (each.requires_grad and (one.statements.update or any(autograd.HOOKS(each)))):
                raise Unfit("")
        others = [
            None if place in one.places else (type(each), each) if is_plain(each) else id(each)
            for place, each in enumerate(one.values)
        ]
        before, self._others, guard = self._others, others, self._audit.guard
        if before is not None and others != before:
            names = zip(self._statements.given, others, before, strict=True)  # type: ignore[call-overload]
            self._invalidate(f"`{next(name for name, now, then in names if now != then)}` keeps changing")
        elif guard is not None and not guard.holds():
            self._invalidate(f"{guard.change()} keeps changing")
        if guard is None or self._audit.guard is None:
            return None
        if len(set(map(id, inputs))) < len(inputs) or not self._audit.changed_memory.isdisjoint(map(memory_of, inputs)):
            return None
        shapes = tuple((each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in inputs)
        key = shapes, tuple([each.grad is None for each in guard.all_weights]), modes_now()
        if (graph := self._graphs.get(key)) is None and self._is_worth_recording(key):
            with self._spending():
                graph = self._record(key, one)
        return graph

    def _is_worth_recording(self, key: Hashable) -> bool:
        self._sightings[key] += 1
        if len(self._sightings) > _MOST_KEYS:
            self.stop()
        recurs = self._sightings[key] > 1 and self._sightings[key] >= _LEAST_SHARE * (
            self._sightings.total() + self._replays
        )
        return self.is_on and recurs and len(self._graphs) < _MOST_GRAPHS and CallTrace.is_possible()

    def _record(self, key: Hashable, one: Pass) -> StepGraph | None:
        graph, timing = self._trials.best_graph(self._audit, one, self._passes_left)
        if timing.total_s * _GAIN > max(0.0, min(self._live) - self._update_s):
            self.stop()
            return None
        self._graphs[key], self._replay_s = graph, timing.total_s
        self._has_branched |= graph.has_branches
        for name in self._speed_ups:
            self._ledger.apply(name, self._name)
        return graph
