"""Running narrow linear layers that get the same input as one wide product, as attention written head by head allows.

Each would read that input again, and give it a gradient of its own to add up.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

#: With fewer or wider layers, taking the wide result apart costs what the one product saves.
_FEWEST_LAYERS, _MOST_WIDTH = 4, 0.5


class Layer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


#: Layers that get the same input, by the ``id`` of the first one's weight.
Groups = dict[int, list[Layer]]


class Products:
    """Follows one call's operators."""

    def __init__(self) -> None:
        self._input: object = None
        #: The addresses of each product's weight and bias, for each run of products with one input.
        self._runs: list[list[tuple[int, int | None]]] = []

    def note(self, name: str, tensors: Sequence[torch.Tensor], result: Any) -> None:
        if name.endswith("_"):
            self._input = None
        if name not in ("mm", "addmm", "linear") or any(t.is_nested or t.layout != torch.strided for t in tensors):
            return
        given, weight, *bias = [*tensors[1:], tensors[0]] if name == "addmm" else tensors
        if (key := (given.data_ptr(), given.shape)) != self._input:
            self._input = key
            self._runs.append([])
        self._runs[-1].append((weight.data_ptr(), bias[0].data_ptr() if bias else None))

    def groups(self, tensors: Sequence[torch.Tensor], trained: Sequence[torch.Tensor]) -> Groups:
        """``tensors`` are those that the call may read, and ``trained`` those that its outputs give a gradient."""
        known = [*trained, *(each for each in tensors if not (each.requires_grad and torch.is_grad_enabled()))]
        by_address: dict[int | None, Any] = {each.data_ptr(): each for each in known} | {None: None}
        found: dict[object, dict[int, Layer]] = collections.defaultdict(dict)
        for number, run in enumerate(self._runs):
            for layer in (Layer(*map(by_address.__getitem__, each)) for each in run if by_address.keys() >= set(each)):
                if layer.weight.dim() == 2 and len(layer.weight) <= _MOST_WIDTH * layer.weight.shape[1]:
                    kind = tuple(None if t is None else (t.shape, t.dtype, t.requires_grad) for t in layer)
                    found[number, kind].setdefault(id(layer.weight), layer)
        return {next(iter(group)): list(group.values()) for group in found.values() if len(group) >= _FEWEST_LAYERS}


class _AsOne(torch.autograd.Function):
    """As with the layers themselves, each result has its own contiguous memory, and one that is not used leaves its
    layer without a gradient."""

    @staticmethod
    def forward(context: Any, given: torch.Tensor, count: int, *weights_and_biases: torch.Tensor) -> Any:
        weights, biases = weights_and_biases[:count], weights_and_biases[count:]
        weight = torch.stack(weights).to(given.dtype)
        wide = functional.linear(given, weight.flatten(0, 1), torch.cat(biases) if biases else None)
        context.set_materialize_grads(False)
        context.save_for_backward(given, weight)
        return wide.unflatten(-1, (count, -1)).movedim(-2, 0).contiguous().flatten(0, 1).unsafe_chunk(count)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        (given, weight), count, needed = context.saved_tensors, len(gradients), context.needs_input_grad
        found: list[torch.Tensor | None] = [None] * len(needed)
        if not (used := {index: each for index, each in enumerate(gradients) if each is not None}):
            return tuple(found)
        wide = torch.cat(list(used.values()), -1).flatten(0, -2)
        weight = weight if len(used) == count else torch.stack([weight[index] for index in used])
        found[0] = (wide @ weight.flatten(0, 1)).view(given.shape) if needed[0] else None
        of_weights = wide.T @ given.flatten(0, -2) if needed[2] else None
        of_biases = wide.sum(0) if len(needed) > 2 + count and needed[-1] else None
        for first, whole in ((2, of_weights), (2 + count, of_biases)):
            for index, each in zip(used, whole.float().chunk(len(used)), strict=True) if whole is not None else ():
                found[first + index] = each
        return tuple(found)


def is_own_node(node: Any) -> bool:
    """Whether an autograd node is that of merged layers, whose Python only computes."""
    return getattr(node, "_forward_cls", None) is _AsOne


def _as_one(given: torch.Tensor, group: list[Layer]) -> Sequence[torch.Tensor]:
    # A mode that gives operators other weights does not see a function's arguments, but it does see these views.
    views = [each.view_as(each) for column in zip(*group, strict=True) for each in column if each is not None]
    results: Sequence[torch.Tensor] = _AsOne.apply(given, len(group), *views)
    return results


class _Ready(NamedTuple):
    given: torch.Tensor
    bias: torch.Tensor | None
    has_gradients: bool
    result: torch.Tensor


class Merging:
    """For one call."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._ready: dict[int, _Ready] = {}

    def forget(self) -> None:
        """Once an input or a weight may have changed."""
        self._ready.clear()

    def linear(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Under autocast, for an input that has been given its type."""
        has_gradients = torch.is_grad_enabled()
        if (group := self._groups.get(id(weight))) and given.dim() > 1 and given.numel():
            for layer, result in zip(group, _as_one(given, group), strict=True):
                self._ready[id(layer.weight)] = _Ready(given, layer.bias, has_gradients, result)
        ready = self._ready.pop(id(weight), None)
        if ready is not None and ready.given is given and ready.bias is bias and ready.has_gradients == has_gradients:
            return ready.result
        return functional.linear(given, weight, bias)
