"""Some statements of a training step, with their backward pass, as a CUDA graph for each of their parts."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbperf._compat import autograd, graphs
from nbperf._compat.autograd import memory_of
from nbperf._compat.interrupts import deferred
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs.branches import branching
from nbperf.speedups.graphs.graph import gradient, is_input
from nbperf.speedups.graphs.module_audit import by_dtype, nodes_behind
from nbperf.speedups.graphs.module_graph import Gradients
from nbperf.speedups.graphs.statements import Around, Statements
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
    #: Makes the update between two parts.
    update: Callable[[], object] = lambda: None

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.values[place] for place in self.places]

    def run(self, around: Around = lambda part: part()) -> dict[str, Any]:
        return self.statements.run(self.names, self.values, around, self.update)

    @contextlib.contextmanager
    def apart(self, weights: Tensors) -> Iterator[Pass]:
        """The same pass on copies of the inputs and the gradients, and without an update. Nothing of it stays."""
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


def _copier(variables: dict[str, Any], guard: Guard) -> Callable[[], Any]:
    """Gives them with copies of the tensors that a replay writes."""
    leaves, structure = autograd.flatten(variables, guard.knows)
    own = {i: each.detach() for i, each in enumerate(leaves) if torch.is_tensor(each) and not guard.knows(each)}
    others = [None if index in own else each for index, each in enumerate(leaves)]
    return lambda: autograd.unflatten(
        [own[i].clone() if i in own else each for i, each in enumerate(others)], structure
    )


class _PartGraph:
    """A replay lists the gradients that were there, and then copies of all that is new."""

    def __init__(
        self, part: Callable[[], None], weights: Tensors, reads: bool, device: torch.device, pool: Any
    ) -> None:
        self._weights, self._before = weights, list(map(gradient, weights))
        self._read = [index for index, each in enumerate(self._before) if each is not None and reads]
        self._read_tensors: Any = [self._before[index] for index in self._read]
        self._read_groups = _groups(self._read_tensors)
        self._replay, self._packed = graphs.record(device, functools.partial(self._packing, part), pool)
        self.tensors: list[Any] = [*self._before, *self._in_one_piece]
        self._places = {id(each): index for index, each in enumerate(self.tensors) if each is not None}
        self._first_single = len(self.tensors)
        self._left = [self.place(each.grad) for each in weights]

    def _packing(self, part: Callable[[], None]) -> Gradients:
        """New gradients are then copied in one piece."""
        part()
        old, now = set(map(id, self._before)), (each.grad for each in self._weights)
        new = {id(each): each for each in now if each is not None and id(each) not in old and each.is_contiguous()}
        self._in_one_piece = list(new.values())
        packed = Gradients(self._in_one_piece)
        with torch.no_grad():
            _copy(packed.places, self._in_one_piece, _groups(self._in_one_piece))
        return packed

    def place(self, tensor: torch.Tensor | None) -> int | None:
        """Where a replay is to list it."""
        if tensor is not None and id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._places.get(id(tensor))

    def add_input(self, tensor: torch.Tensor, place: int) -> None:
        self._places[id(tensor)] = place

    def finish(self) -> None:
        self._singles = [each.detach() for each in self.tensors[self._first_single :]]
        self._single_groups = _groups(self._singles)
        del self.tensors, self._places, self._before

    def __call__(self) -> list[Any]:
        before = list(map(gradient, self._weights))
        read: Any = [before[index] for index in self._read]
        with torch.no_grad():
            _copy(self._read_tensors, read, self._read_groups)
            self._replay()
            _copy(read, self._read_tensors, self._read_groups)
            singles = list(map(torch.empty_like, self._singles))
            _copy(singles, self._singles, self._single_groups)
            tensors = [*before, *self._packed.copies(), *singles]
        left = [None if index is None else tensors[index] for index in self._left]
        if not all(map(operator.is_, left, before)):
            for weight, new in zip(self._weights, left, strict=True):
                weight.grad = new
        return tensors


class StepGraph:
    """Building one changes nothing.

    ``written`` is what such a pass changes in place, apart from gradients. ``reads`` says of each part whether it uses
    the gradients that were there before it. With ``branches``, independent operators run side by side.
    """

    def __init__(
        self, one: Pass, guard: Guard, trace: CallTrace, written: Tensors, reads: Sequence[bool], branches: bool
    ) -> None:
        weights, self._written, self.trace = guard.all_weights, written, CallTrace(within=trace)
        device, pool = (one.inputs or guard.tensors)[0].device, graphs.new_pool()
        self.has_branches = branches
        self._parts: list[_PartGraph] = []
        #: Gives the cell's variables as the first of two parts has left them.
        self._early: Callable[[], dict[str, Any]] = dict

        def record(part: Callable[[], None]) -> None:
            traced = self.trace.active()(part)
            traced = branching(device)(traced) if branches else traced
            if self._parts and one.statements.at_top:
                early = {name: one.names[name] for name in one.statements.parts[0].bound if name in one.names}
                self._early = _copier(early, guard)
            self._parts.append(_PartGraph(traced, weights, reads[len(self._parts)], device, pool))

        graphs.renew_accumulators(weights)
        try:
            with one.apart(weights) as fixed, fresh_casts():
                self._describe(fixed.run(record), fixed.inputs, guard)
            for each in self._parts:
                each.finish()
        finally:
            graphs.renew_accumulators(weights)

    def _describe(self, results: dict[str, Any], inputs: Tensors, guard: Guard) -> None:
        """By places in what the last part lists. The inputs come after that."""
        last, (leaves, self._structure) = self._parts[-1], autograd.flatten(results, guard.knows)
        for index, each in enumerate(inputs):
            last.add_input(each, index - len(inputs))
        own = [
            torch.is_tensor(each) and (_among(each, [*inputs, *last.tensors]) or not guard.knows(each))
            for each in leaves
        ]
        self._leaves = [
            (last.place(each), None) if is_own else (None, each) for each, is_own in zip(leaves, own, strict=True)
        ]
        listed = [*last.tensors, *inputs]
        live = {last.place(each): each for each in listed if each is not None and each.requires_grad}
        self._spent: Any = [index for index, each in live.items() if not each.is_leaf]
        self._own_leaves: Any = [(index, last.place(each.grad)) for index, each in live.items() if each.is_leaf]
        self._inputs = [each.detach() for each in inputs]
        self._token = torch.empty(0, device="cpu", requires_grad=True)

    def __call__(self, one: Pass) -> dict[str, Any]:
        inputs = one.inputs
        with torch.no_grad():
            for fixed, each in zip(self._inputs, inputs, strict=True):
                fixed.copy_(each)
        for part in self._parts[:-1]:
            part()
            try:
                one.update()
            except BaseException:
                one.names.update(self._early())
                raise
        tensors = [*self._parts[-1](), *inputs]
        torch.autograd.graph.increment_version(self._written)
        if self._spent:
            with torch.enable_grad():
                spent = _Spent.apply(self._token, [tensors[index] for index in self._spent])
            for index, each in zip(self._spent, spent, strict=True):
                tensors[index] = each
        for index, grad in self._own_leaves:
            tensors[index].requires_grad_().grad = None if grad is None else tensors[grad]
        results: dict[str, Any] = autograd.unflatten(
            [value if index is None else tensors[index] for index, value in self._leaves], self._structure
        )
        return results
