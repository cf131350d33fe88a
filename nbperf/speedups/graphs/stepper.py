"""Deciding, for each call of a graphed step, whether to run it, check it, record it or replay it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from nbperf._compat import autograd, cuda, dispatch, graphs
from nbperf.errors import describe
from nbperf.observe import reach, watch
from nbperf.observe.discovery import has_weights
from nbperf.observe.usercode import place_in
from nbperf.speedups.graphs import audit
from nbperf.speedups.graphs.audit import Audit, Event
from nbperf.speedups.graphs.capturable import Capturable
from nbperf.speedups.graphs.graph import Graph, gradient, is_input, modes_now
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Guard
from nbperf.speedups.recipes import fresh_casts

#: Lazy set-up may spoil this many checks of a step before it is given up on.
_MOST_STRIKES = 2
#: A graph that is replayed fewer times has cost more than it saved.
_WORTHWHILE = 20
_MOST_ENTRIES, _MOST_KEYS = 32, 1024
_training = operator.attrgetter("training")
_MOST_REASONS = 8
#: After so many calls that were each of a new kind, the user is told why.
_MOST_NEW_IN_A_ROW = 6
#: Where no two calls are alike, so many run without any bookkeeping.
_REST_CALLS = 64


@dataclass
class Status:
    """What a graphed function has done so far."""

    graphs: int = 0
    replays: int = 0
    #: Why it ran eagerly, where it had to.
    reasons: list[str] = field(default_factory=list)


def _signature(leaf: Any) -> tuple[Any, ...]:
    if is_input(leaf):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    return (
        ("value", type(leaf), leaf)
        if type(leaf) in reach.ATOMS or isinstance(leaf, np.generic)
        else ("object", id(leaf))
    )


@dataclass
class _Call:
    function: Callable[..., Any]
    leaves: Sequence[Any]
    #: How the leaves make up the arguments, or ``None`` where they are the arguments.
    structure: Any

    def run(self, leaves: Sequence[Any] | None = None) -> Any:
        leaves = self.leaves if leaves is None else leaves
        args, kwargs = (leaves, {}) if self.structure is None else autograd.unflatten(list(leaves), self.structure)
        return self.function(*args, **kwargs)

    def name(self, index: int) -> str:
        with contextlib.suppress(TypeError, ValueError, IndexError):
            if self.structure is None:
                return list(inspect.signature(self.function).parameters)[index]
        return "an argument"

    def guard(self, trace: CallTrace | None = None) -> Guard:
        others = [(self.name(index), leaf) for index, leaf in enumerate(self.leaves) if not is_input(leaf)]
        roots = [(getattr(self.function, "__name__", "step"), self.function), *others]
        return Guard(roots, audit.limits(), trace)

    def device(self, guard: Guard) -> torch.device | None:
        return next((leaf.device for leaf in self.leaves if is_input(leaf)), guard.device)


@dataclass(eq=False)
class _Entry:
    """A step for one kind of input, in one state of train and eval modes and of gradients being there or not."""

    key: Hashable
    guard: Guard
    #: The modules and weights that the step uses, with whether each was training, and was without a gradient.
    modules: list[nn.Module] = field(default_factory=list)
    weights: list[torch.Tensor] = field(default_factory=list)
    modes_and_gradients: tuple[list[bool], list[bool]] = field(default_factory=lambda: ([], []))
    #: The call that ``guard`` was built from.
    trace: CallTrace | None = None
    audit: Audit | None = None
    ready: bool = False
    strikes: int = 0
    suspicion: str = ""
    changed_inputs: Sequence[int] = ()
    #: That of the step's other tensors, where it changes them or an input. A graph has its inputs apart from those.
    changed_memory: set[int] = field(default_factory=set)
    reads_gradients: bool = True
    graph: Graph | None = None
    replays: int = 0
    refused: bool = False

    def now(self, gradients: list[Any]) -> object:
        return list(map(_training, self.modules)), [grad is None for grad in gradients]

    def needs_shared_memory(self, leaves: Sequence[Any]) -> bool:
        """Whether a change in place would reach an input under another name, or the other way round."""
        memory = [autograd.memory_of(leaf) for leaf in leaves if is_input(leaf) and leaf.numel()]
        return not self.changed_memory.isdisjoint(memory) or bool(
            self.changed_inputs and len(set(memory)) < len(memory)
        )

    def use(self, guard: Guard) -> None:
        self.guard, known = guard, {id(each) for each in (*self.modules, *self.weights)}
        modules = [each for each in guard.modules if id(each) not in known]
        weights = [each for each in guard.all_weights if id(each) not in known]
        self.modules += modules
        self.weights += weights
        self.modes_and_gradients[0].extend(map(_training, modules))
        self.modes_and_gradients[1].extend(each.grad is None for each in weights)


class Stepper:
    def __init__(self, function: Callable[..., Any], most_graphs: int) -> None:
        self.status = Status()
        self._function, self._most_graphs = function, most_graphs
        self._entries: list[_Entry] = []
        self._seen: dict[Hashable, None] = {}
        self._optimizers = Capturable()
        self._first_sights = self._unmatched = self._churn = self._resting = 0
        self._inside = False

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A tool that watches operators has to see them, and a graph cannot be recorded inside another.
        if self._inside or dispatch.any_mode_active() or cuda.is_capturing():
            return self._function(*args, **kwargs)
        nested = kwargs or any(isinstance(each, (tuple, list, dict)) for each in args)
        call = _Call(self._function, *(autograd.flatten((args, kwargs)) if nested else (args, None)))
        if self._resting:
            self._resting -= 1
            return self._eager(call)
        key = tuple(map(_signature, call.leaves)), nested and str(call.structure), modes_now()
        for entry in self._entries:
            if entry.key == key:
                gradients = list(map(gradient, entry.weights))
                if entry.now(gradients) == entry.modes_and_gradients:
                    return self._known(entry, call, gradients)
        return self._unknown(key, call)

    def _explain(self, why: str) -> None:
        if why not in self.status.reasons and len(self.status.reasons) < _MOST_REASONS:
            self.status.reasons.append(why)
            name = getattr(self._function, "__name__", "the step")
            warnings.warn(f"nbperf.graphed runs {name} without a CUDA graph: {why}.", RuntimeWarning, stacklevel=2)

    def _eager(self, call: _Call) -> Any:
        if all(entry.refused for entry in self._entries):
            self._optimizers.release()
            return call.run()
        with self._optimizers.active():
            return call.run()

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self.status.graphs -= entry.graph is not None

    def _unknown(self, key: Any, call: _Call) -> Any:
        if key not in self._seen:
            self._first_sights += 1
            if self._first_sights == _MOST_NEW_IN_A_ROW and call.device(call.guard()) is not None:
                self._explain(self._why_new(key, call))
            if len(self._seen) >= _MOST_KEYS:
                self._seen.clear()
            self._seen[key] = None
            return self._eager(call)
        self._unmatched += 1
        if self._unmatched > 2 * self._most_graphs + 4 and self.status.graphs < self._most_graphs:
            self._explain("no two calls are alike in their arguments, train and eval modes, and gradients")
            self._resting = _REST_CALLS
        if self.status.graphs >= self._most_graphs:
            # A graph for another model or optimizer, or for another value of a number, has had its day.
            for entry in [each for each in self._entries if each.graph and _others(each.key) != _others(key)][:1]:
                self._drop(entry)
                self._note_churn(entry, "its arguments keep changing")
        if self.status.graphs >= self._most_graphs:
            self._explain(f"it has its {self._most_graphs} graphs, and this is another shape of input")
            return self._eager(call)
        entry = _Entry(key, call.guard())
        entry.use(entry.guard)
        if len(self._entries) >= _MOST_ENTRIES + self._most_graphs:
            self._drop(next(each for each in self._entries if each.graph is None))
        self._entries.append(entry)
        if call.device(entry.guard) is None:  # Nothing is on a GPU.
            entry.refused = True
        elif any(is_input(leaf) and leaf.requires_grad for leaf in call.leaves):
            self._refuse(entry, "one of its arguments needs a gradient")
        return self._eager(call) if entry.refused else self._check(entry, call)

    def _why_new(self, key: Any, call: _Call) -> str:
        last: Any = next(reversed(self._seen), key)
        for index, (now, then) in enumerate(zip(key[0], last[0], strict=False)):
            if now != then:
                name = call.name(index) if " " in call.name(index) else f"`{call.name(index)}`"
                if isinstance(now[0], str):
                    return f"{name} is new in every call, and a graph would freeze it. Pass a tensor on the GPU instead"
                return f"the shape of {name} keeps changing. Pad the batches to a few lengths"
        return "its arguments keep changing"

    def _note_churn(self, entry: _Entry, why: str) -> None:
        self._churn = 0 if entry.replays >= _WORTHWHILE else self._churn + 1
        if self._churn > _MOST_STRIKES:
            self._explain(why)
            self._resting = 2 ** min(self._churn, 10)

    def _refuse(self, entry: _Entry, why: str) -> None:
        entry.refused, entry.audit = True, None
        self._explain(why)

    def _known(self, entry: _Entry, call: _Call, gradients: list[Any]) -> Any:
        self._first_sights = self._unmatched = 0
        if entry.refused:
            return self._eager(call)
        if not entry.guard.holds() or not all(rate.follow() for rate in (entry.graph.rates if entry.graph else ())):
            what = entry.guard.change() or "the learning rate"
            self._drop(entry)
            self._note_churn(entry, f"{what} changes between steps, and a graph would freeze it")
            return self._eager(call) if self._resting else self._unknown(entry.key, call)
        if not entry.ready:
            return self._check(entry, call)
        if entry.needs_shared_memory(call.leaves):
            self._explain("an argument shares its memory with another tensor, and the step changes one of them")
            return self._eager(call)
        if entry.graph is None:
            self._record(entry, call)
        graph = entry.graph
        if graph is None:
            return self._eager(call)
        result = self._announced(entry, call, lambda: (graph.replay(call.leaves, gradients), graph.events))
        entry.replays += 1
        self.status.replays += 1
        return result

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        watcher, self._inside = watch.active(), True
        try:
            with watcher.unwatched() if watcher else contextlib.nullcontext(), fresh_casts():
                yield
        finally:
            self._inside = False

    def _announced(self, entry: _Entry, call: _Call, run: Callable[[], tuple[Any, Sequence[Event]]]) -> Any:
        """nbperf's tools count steps by the calls that a replay does not make."""
        watcher = watch.active()
        if watcher is None:
            return run()[0]
        model = next(filter(has_weights, entry.modules), None)
        depth = (
            watcher.enter(watch.STEP_CODE)
            if model is None
            else watcher.enter(watch.CALL, model, (tuple(call.leaves), {}))
        )
        try:
            result, events = run()
        except BaseException:
            watcher.leave(depth, completed=False)
            raise
        watcher.leave(depth, result)
        for event in events:
            watcher.leave(watcher.enter(*event))
        return result

    def _check(self, entry: _Entry, call: _Call) -> Any:
        if not CallTrace.is_possible():
            return self._eager(call)
        return self._announced(entry, call, functools.partial(self._audited, entry, call))

    def _audited(self, entry: _Entry, call: _Call) -> tuple[Any, Sequence[Event]]:
        guard, own, device = entry.guard, Audit(), call.device(entry.guard)
        assert device is not None
        inputs = {index: autograd.version(leaf) for index, leaf in enumerate(call.leaves) if is_input(leaf)}
        gradients = [(grad, autograd.version(grad)) for grad in map(gradient, entry.weights) if grad is not None]
        streams = guard.streams()
        graphs.renew_accumulators(entry.weights)
        with self._alone(), self._optimizers.active(), graphs.side_stream(device):
            result = own.run(call.run)
        graphs.renew_accumulators(entry.weights)
        drawn = next((name for name, position in guard.streams().items() if position != streams[name]), "")
        changed = guard.change()
        # A call vouches for a guard only if that was built from the same lines, and held all through it.
        vouches = entry.trace is not None and entry.trace.covers(own.python) and not changed
        traced = guard if vouches or own.problem else call.guard(own.python)
        blind = traced.blind_spot and f"it reads {traced.blind_spot}, and a change to that would go unseen"
        problem = own.problem or blind
        if not (vouches or problem):
            entry.trace = own.python
            entry.use(traced)
        flaw = f"the step itself changes {changed}, which a replay would not" if changed else ""
        flaw = flaw or (own.difference(entry.audit) if entry.audit else "")
        flaw = flaw or ("it runs other lines in each call" if entry.audit and not vouches else "")
        entry.strikes += bool(flaw or problem)
        if drawn:
            self._refuse(entry, f"it draws from {drawn}, and a graph would freeze what it got")
        elif entry.strikes > (_MOST_STRIKES if flaw and not problem else 1):
            self._refuse(entry, problem or flaw)
        else:
            entry.suspicion = own.suspicion
            entry.ready = entry.audit is not None and not (flaw or problem)
            entry.audit = None if changed or problem or entry.ready else own
            entry.changed_inputs = [i for i, version in inputs.items() if autograd.version(call.leaves[i]) != version]
            others = set(map(autograd.memory_of, entry.guard.tensors))
            entry.changed_memory = others if entry.changed_inputs else others & own.written
            entry.reads_gradients = any(
                grad.is_sparse or autograd.version(grad) != version or grad.data_ptr() in own.touched
                for grad, version in gradients
            )
        return result, own.events

    def _record(self, entry: _Entry, call: _Call) -> None:
        device = call.device(entry.guard)
        assert device is not None
        if self.status.graphs >= self._most_graphs:
            self._drop(entry)
            return
        try:
            with self._alone():
                graph = Graph(
                    call.run,
                    call.leaves,
                    entry.weights,
                    device,
                    self._optimizers,
                    changed_inputs=entry.changed_inputs,
                    reads_gradients=entry.reads_gradients,
                )
        except Exception as error:
            place = place_in(reversed(list(traceback.walk_tb(error.__traceback__))))
            self._refuse(entry, entry.suspicion or f"recording it failed with {describe(error, 160)}{audit.at(place)}")
            return
        if all(rate.follow() for rate in graph.rates):
            entry.graph = graph
            self.status.graphs += 1


def _others(key: Any) -> list[object]:
    return [part for part in key[0] if isinstance(part[0], str)]


def wrap(function: Callable[..., Any], most_graphs: int) -> Callable[..., Any]:
    """A plain function, so that it binds as a method and nbperf's own tools see through it."""
    stepper = Stepper(function, most_graphs)
    usable = graphs.available()

    @functools.wraps(function, updated=())
    def step(*args: Any, **kwargs: Any) -> Any:
        return stepper(args, kwargs) if usable else function(*args, **kwargs)

    step.status = stepper.status  # type: ignore[attr-defined]
    return step
