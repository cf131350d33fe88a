"""Establishing, from passes that run for real, that some statements are tensor work and nothing else."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbperf._compat import autograd
from nbperf._compat.autograd import memory_of
from nbperf.measure import agreement, distance
from nbperf.observe import watch
from nbperf.observe.usercode import Place, nested_code
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs.audit import Audit, limits
from nbperf.speedups.graphs.graph import gradient
from nbperf.speedups.graphs.module_audit import GRADIENT_HOOKS, changing, has_hidden_dropout, restoring
from nbperf.speedups.graphs.step_graph import Pass, StepGraph, check_results
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Guard

#: Gives a graph that has been checked, with branches or without.
Recorder = Callable[[bool], StepGraph]


class StepAudit:
    """One pass shows the lines to build a guard from, and the next one that the guard holds all through a pass."""

    def __init__(self) -> None:
        #: Set once a pass has vouched for it.
        self.guard: Guard | None = None
        #: Why the statements have to run as they are, and where.
        self.obstacle: tuple[str, Place | None] | None = None
        self.backward_passes = self.operators = 0
        #: The memory that an input must not share, since a replay works on a copy of the input.
        self.changed_memory: set[int] = set()
        self._trace: CallTrace | None = None
        self._state: list[list[torch.Tensor]] = []
        self._has_flaw = False

    def forget(self) -> None:
        self.guard, self._state = None, []

    def _new_guard(self, one: Pass) -> Guard:
        statements, trace = one.statements, self._trace
        assert trace is not None
        if statements.at_top:
            codes = (code for part in statements.parts for code in nested_code(part.code))
            trace.variables = {code: {*statements.given, *statements.bound} for code in codes}
        given = enumerate(zip(statements.given, one.values, strict=True))
        roots = [pair for place, pair in given if place not in one.places]
        guard = Guard(roots, dataclasses.replace(limits(), updates=False), trace)
        if guard.blind_spot:
            raise Unfit(f"it reads {guard.blind_spot}, and a change to that would go unseen")
        if generator := next(iter(guard.own_generators), ""):
            raise Unfit(f"it draws from {generator}, and a trial would too")
        if any(each.grad_fn for each in guard.tensors):
            raise Unfit("it uses a tensor that another part of the step has computed")
        if len({each.device for each in (*guard.tensors, *one.inputs)}) != 1:
            raise Unfit("it does not run on one GPU")
        if any(each.training and has_hidden_dropout(each) for each in guard.modules):
            raise Unfit("a recurrent layer has dropout, which cannot be checked")
        words = {word for code in trace.lines for word in trace.names(code)}
        if any(any(autograd.HOOKS(each)) for each in guard.weights) or words & GRADIENT_HOOKS:
            raise Unfit("it has a hook on a gradient")
        return guard

    @contextlib.contextmanager
    def _concluding(self, audit: Audit) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, Unfit) else f"checking it failed ({error!r})"
            self.obstacle = why, audit.python.place or (audit.wait[1] if audit.wait else None)
            self.guard = self._trace = None

    def run(self, one: Pass) -> dict[str, Any]:
        """Make the pass. A fault in the audit becomes its ``obstacle``."""
        audit, guard = Audit(whole_step=False), None
        with self._concluding(audit):
            if self._trace is not None:
                guard = self._new_guard(one)
                streams, inputs = guard.streams(), _condition(one)
        if self.obstacle:
            return one.run()
        results = one.run(audit.run if guard else lambda part: audit.python.active()(part)())
        with self._concluding(audit):
            _check_effects(audit)
            if guard is not None and self._trace is not None:
                if drawn := next((name for name, at in guard.streams().items() if at != streams[name]), ""):
                    raise Unfit(f"it draws from {drawn}, and a replay would not")
                changed = guard.change()
                if self._trace.covers(audit.python) and not changed:
                    _check_pass(one, inputs, results, guard, audit)
                    self.guard, self._state = guard, changing(guard.tensors, audit.written)
                    self.changed_memory = {memory_of(each) for group in (*self._state, guard.weights) for each in group}
                    self.backward_passes, self.operators = len(audit.events), len(audit.operators)
                    return results
                if self._has_flaw:
                    raise Unfit(
                        f"it changes {changed}, which a replay would not"
                        if changed
                        else "it runs other lines each time"
                    )
                self._has_flaw = True
                audit.python.include(self._trace)
            self._trace = audit.python
        return results

    @contextlib.contextmanager
    def trial(self, one: Pass) -> Iterator[Pass]:
        """Nothing is left of what the block does with the pass that it is given."""
        assert self.guard is not None
        with (
            restoring(self._state, (one.inputs or self.guard.tensors)[0].device),
            one.apart(self.guard.all_weights) as own,
        ):
            yield own

    def _outcome(self, one: Pass, run: Callable[[Pass], dict[str, Any]]) -> list[list[torch.Tensor | None]]:
        assert self.guard is not None
        weights, between = self.guard.all_weights, list[torch.Tensor | None]()
        with self.trial(one) as own:
            own.update = lambda: between.extend(None if each.grad is None else each.grad.clone() for each in weights)
            results = [each.detach().clone() for each in autograd.tensors_in(run(own))]
            state = [each.clone() for group in self._state for each in group]
            return [
                *([each] for each in (*results, *state)),
                list(map(gradient, (*weights, *own.inputs))),
                between,
            ]

    def recorder(self, one: Pass) -> Recorder:
        """For this pass. Neither it nor its result has any effect, and both may raise ``Unfit`` or ``Strayed``."""
        guard, trace = self.guard, self._trace
        assert guard is not None and trace is not None
        audit, reads, versions = Audit(whole_step=False), list[bool](), list(map(autograd.version, guard.tensors))
        audit.python, found_there = CallTrace(within=trace), list[list[torch.Tensor]]()

        def run_part(part: Callable[[], None]) -> None:
            found_there.append([each.grad for each in guard.all_weights if each.grad is not None])
            audit.touched.clear()
            audit.run(part)
            reads.append(any(each.data_ptr() in audit.touched for each in found_there[-1]))

        def audited(own: Pass) -> dict[str, Any]:
            inputs, results = _condition(own), own.run(run_part)
            _check_effects(audit)
            _check_pass(own, inputs, results, guard, audit)
            _check_dropped(results, found_there, guard)
            return results

        expected = self._outcome(one, audited)
        # A write through `.data` leaves the version as it is.
        written = [each for each, then in zip(guard.tensors, versions, strict=True) if autograd.version(each) != then]
        precision = distance.precision_of([*guard.tensors, *one.inputs], any("conv" in op for op in audit.operators))

        def record(branches: bool) -> StepGraph:
            graph = StepGraph(one, guard, trace, written, reads, branches)
            if changed := guard.change():
                raise Unfit(f"it changes {changed}, which a replay would not")
            if not (trace.covers(graph.trace) and trace.covers(audit.python)):
                trace.include(graph.trace)
                trace.include(audit.python)
                self.guard = self._new_guard(one)
            found = self._outcome(one, graph)
            error = max(map(distance.between_whole, expected, found)) if len(expected) == len(found) else float("inf")
            if not agreement.check("updates", error, precision).holds:
                raise Unfit("a replay gave other results")
            return graph

        return record


def _condition(one: Pass) -> object:
    return [(autograd.version(each), each.requires_grad, each.shape, each.data_ptr()) for each in one.inputs]


def _check_effects(audit: Audit) -> None:
    trace = audit.python
    if trace.effect:
        raise Unfit(f"it calls `{trace.effect}`, which a replay would not")
    if trace.compiled or trace.in_backward:
        raise Unfit("it is compiled" if trace.compiled else "its backward pass runs Python")
    if any(activity is not watch.BACKWARD for activity, _ in audit.events):
        raise Unfit("it steps an optimizer")
    if audit.wait:
        raise Unfit(audit.wait[0])


def _check_dropped(results: dict[str, Any], gradients: list[list[torch.Tensor]], guard: Guard) -> None:
    """``gradients`` has those that each part has found. A replay knows only the last part's, and only themselves."""
    memory, known = {memory_of(each) for found in gradients for each in found}, set(map(id, gradients[-1]))
    left = (each for each in autograd.flatten(list(results.values()), guard.knows)[0] if torch.is_tensor(each))
    if any(id(each) not in known and each.numel() and memory_of(each) in memory for each in left):
        raise Unfit("one of its variables shares its memory with an earlier gradient")


def _check_pass(one: Pass, before: object, results: dict[str, Any], guard: Guard, audit: Audit) -> None:
    if _condition(one) != before or not audit.written.isdisjoint(map(memory_of, one.inputs)):
        raise Unfit("it changes its batch in place")
    check_results(results, one, guard)
