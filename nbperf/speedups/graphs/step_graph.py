"""Some statements of a training step, with their backward pass, as one CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbperf._compat import autograd, graphs
from nbperf._compat.autograd import memory_of
from nbperf._compat.interrupts import deferred
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs.graph import gradient, is_input
from nbperf.speedups.graphs.module_audit import by_dtype, nodes_behind
from nbperf.speedups.graphs.step_source import Statements
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Guard
from nbperf.speedups.guard.saved_values import is_plain
from nbperf.speedups.recipes import fresh_casts

Tensors = Sequence[torch.Tensor]


@dataclass
class Pass:
    """One pass through the statements."""

    statements: Statements
    names: dict[str, Any]
    values: Sequence[Any]
    #: Which of the values are tensors that are new in each pass.
    places: Sequence[int]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.values[place] for place in self.places]

    def run(self) -> dict[str, Any]:
        return self.statements.run(self.names, self.values)

    @contextlib.contextmanager
    def apart(self, weights: Tensors) -> Iterator[Pass]:
        """The same pass on copies of the inputs and the gradients, whose variables and gradients then go again."""
        values, statements, before = list(self.values), self.statements, list(map(gradient, weights))
        for place, each in zip(self.places, self.inputs, strict=True):
            values[place] = each.detach().clone().requires_grad_(each.requires_grad)
        variables = (*statements.given, *statements.bound) if statements.at_top else ()
        saved = {name: self.names.pop(name) for name in variables if name in self.names}
        try:
            self.names.update(zip(statements.given, values, strict=True) if variables else ())
            for weight, grad in zip(weights, before, strict=True):
                weight.grad = None if grad is None else grad.clone()
            yield Pass(statements, self.names, values, self.places)
        finally:
            with deferred():
                for name in variables:
                    self.names.pop(name, None)
                self.names.update(saved)
                for weight, grad in zip(weights, before, strict=True):
                    weight.grad = grad


class _Spent(torch.autograd.Function):
    """Makes results such as the loss look as they do after their backward pass."""

    @staticmethod
    def forward(context: Any, token: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, ...]:
        return tuple(tensors)

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
        )


def _copy(targets: Tensors, sources: Tensors, groups: Sequence[Sequence[int]]) -> None:
    autograd.copy_all(*([[side[index] for index in group] for group in groups] for side in (targets, sources)))


def _groups(tensors: Tensors) -> list[list[int]]:
    places = {id(each): index for index, each in enumerate(tensors)}
    return [[places[id(each)] for each in group] for group in by_dtype(tensors)]


def check_results(results: dict[str, Any], one: Pass, guard: Guard) -> None:
    """Raise ``Unfit`` unless copies could stand in for all that a pass has left."""
    inputs = one.inputs
    leaves = autograd.flatten(list(results.values()), guard.knows)[0]
    if odd := [each for each in leaves if not (guard.knows(each) or is_plain(each) or torch.is_tensor(each))]:
        raise Unfit(f"it leaves a {type(odd[0]).__name__}, which cannot be copied")
    new = [each for each in leaves if torch.is_tensor(each) and not guard.knows(each) and not _among(each, inputs)]
    if any(each.grad_fn and not any(map(autograd.is_used_up, nodes_behind(each, ()))) for each in new):
        raise Unfit("it leaves a tensor that may still get a backward pass")
    grads = [each.grad for each in (*guard.all_weights, *inputs, *new) if each.is_leaf and each.grad is not None]
    left = list({id(each): each for each in (*new, *grads)}.values())
    if not all(type(each) is torch.Tensor and is_input(each) and not vars(each) for each in left):
        raise Unfit("it leaves a tensor that is not a dense one on the GPU")
    if any(each.requires_grad for each in grads):
        raise Unfit("its gradients have gradients")
    # Gradients may lie side by side in one buffer.
    own = [memory_of(each) for each in left if each.numel() and not _among(each, grads)]
    own += {memory_of(each) for each in grads if each.numel()}
    if len(set(own)) < len(own) or not set(map(memory_of, (*guard.tensors, *inputs))).isdisjoint(own):
        raise Unfit("one of its variables shares its memory with another tensor")


def _among(tensor: object, tensors: Tensors) -> bool:
    return any(tensor is each for each in tensors)


class StepGraph:
    """Building one changes nothing. ``written`` is what such a pass changes in place, apart from gradients."""

    def __init__(self, one: Pass, guard: Guard, trace: CallTrace, written: Tensors, reads_gradients: bool) -> None:
        self._weights, self._written, self.trace = guard.all_weights, written, CallTrace(within=trace)
        device = (one.inputs or guard.tensors)[0].device
        graphs.renew_accumulators(self._weights)
        try:
            with one.apart(self._weights) as fixed, fresh_casts():
                before = list(map(gradient, self._weights))
                run = functools.partial(self._traced, fixed)
                self._replay, results = graphs.record(device, run, graphs.new_pool())
                self._describe(results, fixed.inputs, before, guard, reads_gradients)
        finally:
            graphs.renew_accumulators(self._weights)

    def _traced(self, one: Pass) -> dict[str, Any]:
        with self.trace.active():
            return one.run()

    def _describe(self, results: dict[str, Any], inputs: Tensors, before: list[Any], guard: Guard, reads: bool) -> None:
        """A replay lists the inputs, the gradients that were there, and then copies of all that is new."""
        leaves, self._structure = autograd.flatten(results, guard.knows)
        self._read = [index for index, each in enumerate(before) if each is not None and reads]
        tensors = [*inputs, *before]
        places = {id(each): index for index, each in enumerate(tensors) if each is not None}

        def place(tensor: torch.Tensor | None) -> int | None:
            if tensor is not None and id(tensor) not in places:
                places[id(tensor)] = len(tensors)
                tensors.append(tensor)
            return places.get(id(tensor))

        own = [id(each) in places or (torch.is_tensor(each) and not guard.knows(each)) for each in leaves]
        self._leaves = [
            (place(each), None) if is_own else (None, each) for each, is_own in zip(leaves, own, strict=True)
        ]
        self._left = [place(each.grad) for each in self._weights]
        first = len(inputs) + len(before)
        live = [i for i, each in enumerate(tensors) if not len(inputs) <= i < first and each.requires_grad]
        self._spent = [index for index in live if not tensors[index].is_leaf]
        self._own_leaves = [(index, place(tensors[index].grad)) for index in live if tensors[index].is_leaf]
        self._inputs = [each.detach() for each in inputs]
        self._before = [before[index] for index in self._read]
        self._new = [each.detach() for each in tensors[first:]]
        self._before_groups, self._new_groups = _groups(self._before), _groups(self._new)
        self._token = torch.empty(0, device="cpu", requires_grad=True)

    def __call__(self, one: Pass) -> dict[str, Any]:
        inputs, before = one.inputs, list(map(gradient, self._weights))
        read, new = [before[index] for index in self._read], list(map(torch.empty_like, self._new))
        with torch.no_grad():
            for fixed, each in zip(self._inputs, inputs, strict=True):
                fixed.copy_(each)
            _copy(self._before, read, self._before_groups)
            self._replay()
            _copy(read, self._before, self._before_groups)
            _copy(new, self._new, self._new_groups)
        torch.autograd.graph.increment_version(self._written)
        tensors = [*inputs, *before, *new]
        if self._spent:
            with torch.enable_grad():
                spent = _Spent.apply(self._token, [tensors[index] for index in self._spent])
            for index, each in zip(self._spent, spent, strict=True):
                tensors[index] = each
        for index, grad in self._own_leaves:
            tensors[index].requires_grad_().grad = None if grad is None else tensors[grad]
        left = [None if index is None else tensors[index] for index in self._left]
        if not all(map(operator.is_, left, before)):
            for weight, new_grad in zip(self._weights, left, strict=True):
                weight.grad = new_grad
        results: dict[str, Any] = autograd.unflatten(
            [value if index is None else tensors[index] for index, value in self._leaves], self._structure
        )
        return results
