"""A module's forward and backward pass as two CUDA graphs, behind one autograd node."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbperf._compat import autograd, graphs, modes
from nbperf._compat.dynamo import untraced
from nbperf.speedups.calls import Call, Result, Unfit
from nbperf.speedups.graphs.module_audit import Audited, by_dtype, nodes_behind, weights_behind
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.recipes import Recipe, fresh_casts

Tensors = Sequence[torch.Tensor]
#: A gradient whose size is a multiple of this leaves the next one aligned for vector loads.
_ALIGNMENT = 4
#: Earlier copies of the gradients that may be in use. With more, the loop keeps some, and each would keep all.
_MOST_COPIES = 1
_SEQUENCES = {list, tuple}


class Substituting(TorchFunctionMode):
    """Gives operators a view in each weight's place. Gradients stop at the views, before the weights' own nodes,
    which belong to another stream and may be in use."""

    def __init__(self, weights: Tensors) -> None:
        super().__init__()
        self.views = [each.view_as(each) for each in weights]
        self._by_id = dict(zip(map(id, weights), self.views, strict=True))

    def _swap(self, value: Any) -> Any:
        return type(value)(map(self._swap, value)) if type(value) in _SEQUENCES else self._by_id.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            with contextlib.suppress(RuntimeError):  # Only torch.tensor takes a number that its type cannot hold.
                return torch.full((), *args, **kwargs or {})  # A graph can hold a fill, but no copy from the host.
        # A call is recorded under a tracer, which makes each call of a Python function here slow.
        is_flat = _SEQUENCES.isdisjoint(map(type, args))
        args = map(self._by_id.get, map(id, args), args) if is_flat else self._swap(args)
        return func(*args, **{name: self._swap(each) for name, each in kwargs.items()} if kwargs else {})

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self if self.views else contextlib.nullcontext()


class Slot:
    """Memory that the graphs for all shapes share. It is taken from a forward pass until its backward pass."""

    def __init__(self) -> None:
        self.pool = graphs.new_pool()
        #: A pool is gone with its last graph.
        self.keeper: object = None
        self._holder: Callable[[], object] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._holder() is None

    def take(self, holder: object) -> None:
        self._holder = weakref.ref(holder)


class Gradients:
    """Where all of a module's backward graphs leave the weights' gradients. One copy then makes them the user's."""

    def __init__(self, weights: Tensors) -> None:
        self._groups = by_dtype(sorted(weights, key=lambda each: each.numel() % _ALIGNMENT != 0))
        self._flats = [group[0].new_zeros(sum(each.numel() for each in group)) for group in self._groups]
        order = {id(each): index for index, each in enumerate(each for group in self._groups for each in group)}
        self._order = [order[id(each)] for each in weights]
        self.places = self._views(self._flats)
        self._in_use: list[weakref.ref[Any]] = []

    def _views(self, flats: Tensors) -> list[torch.Tensor]:
        views = [
            view for flat, group in zip(flats, self._groups, strict=True) for view in modes.split_like(flat, group)
        ]
        return [views[index] for index in self._order]

    def copies(self) -> list[torch.Tensor]:
        self._in_use = [each for each in self._in_use if each() is not None]
        if len(self._in_use) > _MOST_COPIES * len(self._flats):
            singles = list(map(torch.empty_like, self.places))
            autograd.copy_all(by_dtype(singles), by_dtype(self.places))
            return singles
        flats = [flat.clone() for flat in self._flats]
        self._in_use += [weakref.ref(flat.untyped_storage()) for flat in flats]
        return self._views(flats)


class _Pending:
    """What one replayed call's backward pass needs."""

    def __init__(self, graph: ModuleGraph, inputs: Tensors) -> None:
        self.graph, self.inputs, self.versions = graph, inputs, list(map(autograd.version, inputs))
        self.position = graph.audited.position()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pending: _Pending, outputs: Tensors, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.pending, graph = pending, pending.graph
        graph.slot.take(pending)
        context.set_materialize_grads(False)
        context.save_for_backward(graph.token)
        context.mark_non_differentiable(*(each for each, live in zip(outputs, graph.live, strict=True) if not live))
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors  # Raises torch's own error on a second pass without retain_graph.
        pending: _Pending = context.pending
        graph = pending.graph
        found = graph.play_backward(given) if graph.can_play(given) else graph.recompute(pending, given)
        if not modes.backward_keeps_graph():
            context.pending = None
        return None, None, *found


class ModuleGraph:
    """Building one runs the module's Python once and does none of its tensor work. It raises ``Strayed`` before a
    line that the audit has not seen. Then either ``finish`` makes it fit for replays, or ``use_once`` does that work.
    """

    def __init__(self, call: Call, audited: Audited, recipe: Recipe, slot: Slot) -> None:
        self.audited, self.slot, self._recipe = audited, slot, recipe
        #: Whether a backward pass has needed something other than what was recorded.
        self.missed = self.second_derivative = False
        #: The outputs that have had a gradient in such a pass.
        self.missed_outputs: list[bool] = []
        self.trace = CallTrace(within=audited.trace)
        #: For each output that the backward graph starts from, the inputs and weights that its gradient reaches.
        self._reaches: list[set[int]] = []
        self._casts = torch.get_autocast_dtype(graphs.DEVICE), torch.is_autocast_enabled(graphs.DEVICE)
        self._trains = torch.is_grad_enabled() and any(each.requires_grad for each in (*audited.weights, *call.tensors))
        self._state_before = [list(map(torch.empty_like, each)) for each in audited.state] if self._trains else []
        with graphs.side_stream(audited.device):
            self.inputs = [each.clone() for each in call.tensors]
            self._weights: Substituting | None = Substituting(audited.weights)
        substituting, call = self._weights, call.on(self.inputs)

        def forward() -> Any:
            autograd.copy_all(self._state_before, audited.state[: len(self._state_before)])
            is_compiled = recipe.compiled and recipe.compiled.takes(call)  # None of the model's Python runs then.
            with substituting.active(), contextlib.nullcontext() if is_compiled else self.trace.active():
                return recipe.run(call)

        with fresh_casts():
            self._forward, value = graphs.record(audited.device, forward, slot.pool)
        slot.keeper = slot.keeper or self._forward
        self._call, self._value = call, value

    def use_once(self) -> Any:
        """The call's result, with an ordinary autograd graph. The slot must never be used again."""
        self._forward()
        return self._value

    def finish(self, wanted: Sequence[bool], gradients: Gradients) -> None:
        """``wanted`` says which outputs will get a gradient."""
        result = Result(self._value)
        self.live = [each.requires_grad for each in result.tensors]
        self.wanted = tuple(live and index < len(wanted) and wanted[index] for index, live in enumerate(self.live))
        self.token = torch.empty(0, device="cpu")
        if any(self.wanted):
            self._record_backward(result.tensors, gradients)
        self._result = Result(result.on([each.detach() for each in result.tensors]))
        self.inputs = [each.detach() for each in self.inputs]
        self._call, self._value, self._weights = self._call.on(self.inputs), None, None

    def _record_backward(self, outputs: Tensors, gradients: Gradients) -> None:
        assert self._weights is not None
        views, roots = self._weights.views, [each for each, wanted in zip(outputs, self.wanted, strict=True) if wanted]
        nodes = [nodes_behind(each, [*self.inputs, *views]) for each in roots]
        if weights_behind(nodes, [*self.inputs, *views], is_compiled=bool(self._recipe.compiled)):
            raise Unfit("it uses a weight in a way that cannot be followed")
        self._reaches = [{i for i, each in enumerate((*self.inputs, *views)) if each.grad_fn in own} for own in nodes]
        self._given, self._gradients = [torch.empty_like(each.detach()) for each in roots], gradients

        def backward() -> list[torch.Tensor | None]:
            # With the graph retained, the activations outlast a replay, and so a second one is right too.
            found = gradients_of(roots, [*self.inputs, *views], self._given, retain_graph=True)
            own = list(zip(gradients.places, found[len(self.inputs) :], strict=True))
            self._unused = [index for index, (_, each) in enumerate(own) if each is None]
            alike = {id(place): each for place, each in own if each is not None and each.stride() == place.stride()}
            for place, each in own:
                if each is not None and id(place) not in alike:
                    place.copy_(each)
            places = by_dtype(place for place, _ in own if id(place) in alike)
            autograd.copy_all(places, [[alike[id(place)] for place in group] for group in places])
            return found[: len(self.inputs)]

        with self._recipe.settings(), outside_autocast(), torch.autograd.set_multithreading_enabled(False):
            self._backward, self._input_gradients = graphs.record(self.audited.device, backward, self.slot.pool)

    def __call__(self, call: Call) -> Any:
        if not any(self.live):
            return self._result.on(self.play(call.tensors))
        pending = _Pending(self, call.tensors)
        with torch.no_grad():  # First, so that the GPU works while autograd goes through the weights.
            outputs = self.play(call.tensors)
        return self._result.on(_Replay.apply(pending, outputs, *call.tensors, *self.audited.weights))

    def play(self, inputs: Tensors) -> list[torch.Tensor]:
        for fixed, each in zip(self.inputs, inputs, strict=True):
            fixed.copy_(each)
        self._forward()
        return [each.clone() for each in self._result.tensors]

    def _for_wanted(self, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        return [each for each, wanted in zip(given, self.wanted, strict=True) if wanted]

    def can_play(self, given: Sequence[torch.Tensor | None]) -> bool:
        """Zeros can stand in for a missing gradient, unless a weight would then get zeros in place of none."""
        there, own = [each for each in given if each is not None], self._for_wanted(given)
        if torch.is_grad_enabled() or any(map(modes.is_batched, there)):
            return False
        reached = [each for each, gradient in zip(self._reaches, own, strict=True) if gradient is not None]
        if not 0 < len(reached) == len(there):
            return False
        is_known = not self._recipe.narrow_layers  # Their one node seems to reach the weights of all.
        return len(reached) == len(own) or (is_known and set().union(*reached) == set().union(*self._reaches))

    def play_backward(self, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        for fixed, each in zip(self._given, self._for_wanted(given), strict=True):
            fixed.zero_() if each is None else fixed.copy_(each)
        self._backward()
        weights: list[torch.Tensor | None] = [*self._gradients.copies()]
        for index in self._unused:
            weights[index] = None
        return [None if each is None else each.clone() for each in self._input_gradients] + weights

    @contextlib.contextmanager
    def _as_at_the_call(self, pending: _Pending) -> Iterator[None]:
        with self.audited.again(pending.position), torch.autocast(graphs.DEVICE, *self._casts):
            autograd.copy_all(self.audited.state, self._state_before)
            yield

    def recompute(self, pending: _Pending, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Run the forward pass again as plain code, for a second derivative or for other outputs' gradients."""
        self.missed, creates = True, torch.is_grad_enabled()
        self.second_derivative |= creates
        self.missed_outputs = [each is not None for each in given]
        with self._as_at_the_call(pending):
            with torch.enable_grad():
                inputs = as_they_were(pending.inputs, pending.versions, self.inputs)
                weights = Substituting(self.audited.weights)
            with weights.active():  # Only the same precision and layout draw the same dropout masks.
                recipe = self._recipe if self.audited.draws else Recipe()
                outputs = Result(recipe.run_again(self._call.on(inputs), given)).tensors
        roots, seeds = with_seeds(outputs, given)
        return gradients_of(roots, [*inputs, *weights.views], seeds, create_graph=creates)


def with_seeds(outputs: Tensors, given: Sequence[torch.Tensor | None]) -> tuple[Tensors, Tensors]:
    """The outputs that have been given a gradient, and those gradients."""
    roots = [each for each, seed in zip(outputs, given, strict=True) if seed is not None]
    return roots, [each for each in given if each is not None]


def as_they_were(inputs: Tensors, versions: Sequence[int], copies: Tensors) -> list[torch.Tensor]:
    """Tensors that pass their gradients on to a call's inputs, and have the values that those had at the call."""
    return [
        each.view_as(each)
        if autograd.version(each) == version
        else each - each.detach() + copy
        if each.requires_grad
        else copy.clone()
        for each, version, copy in zip(inputs, versions, copies, strict=True)
    ]


def outside_autocast() -> contextlib.AbstractContextManager[object]:
    """A backward pass that is started under autocast would be cast too."""
    casts = torch.is_autocast_enabled(graphs.DEVICE)
    return torch.autocast(graphs.DEVICE, enabled=False) if casts else contextlib.nullcontext()


def gradients_of(roots: Tensors, inputs: Tensors, seeds: Tensors, **options: bool) -> list[torch.Tensor | None]:
    """With ``None`` for each input that has none."""
    live = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(roots, live, seeds, allow_unused=True, **options) if roots else [None] * len(live))
    return [next(found) if each.requires_grad else None for each in inputs]
