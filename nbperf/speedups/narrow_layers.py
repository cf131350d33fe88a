"""Running narrow linear layers that get the same input as one wide product, as attention written head by head allows.

Each would read that input again, and give it a gradient of its own to add up.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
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
        if name not in ("mm", "addmm", "linear") or any(
            each.is_nested or each.layout != torch.strided for each in tensors
        ):
            return
        given, weight, *bias = [*tensors[1:], tensors[0]] if name == "addmm" else tensors
        if (key := (given.data_ptr(), given.shape)) != self._input:
            self._input = key
            self._runs.append([])
        self._runs[-1].append((weight.data_ptr(), bias[0].data_ptr() if bias else None))

    def groups(self, known: Sequence[torch.Tensor], fate: Callable[[torch.Tensor], Hashable]) -> Groups:
        """Layers with another ``fate`` stay apart, since one product gives a gradient to all or to none."""
        by_address: dict[int | None, Any] = {each.data_ptr(): each for each in known} | {None: None}
        uses = collections.Counter(weight for run in self._runs for weight, _ in run)
        found = collections.defaultdict(list)
        for number, run in enumerate(self._runs):
            for weight, bias in run if len(run) >= _FEWEST_LAYERS else ():
                if uses[weight] == 1 and weight in by_address and bias in by_address:
                    layer = Layer(by_address[weight], by_address[bias])
                    if layer.weight.dim() == 2 and len(layer.weight) <= _MOST_WIDTH * layer.weight.shape[1]:
                        kind = tuple(None if each is None else (each.shape, each.dtype, fate(each)) for each in layer)
                        found[number, kind].append(layer)
        return {id(group[0].weight): group for group in found.values() if len(group) >= _FEWEST_LAYERS}


def _as_one(given: torch.Tensor, group: list[Layer]) -> list[torch.Tensor]:
    """Each result is contiguous and no view of the others, and so takes whatever a layer's own would."""
    weights, biases = zip(*group, strict=True)
    wide = functional.linear(given, torch.cat(weights), None if biases[0] is None else torch.cat(biases))
    stacked = wide.unflatten(-1, (len(group), -1)).movedim(-2, 0).contiguous()
    return [each.squeeze(0) for each in stacked.unsafe_chunk(len(group))]


class _Ready(NamedTuple):
    modes: object
    given: torch.Tensor
    bias: torch.Tensor | None
    result: torch.Tensor


class Merging:
    """For one call."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._ready: dict[int, _Ready] = {}
        #: The weights that are to get a gradient, although their layer has not been called so far.
        self.owed: set[int] = set()

    def forget(self) -> None:
        """Once an input or a weight may have changed."""
        self._ready.clear()

    def linear(
        self, modes: object, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """``modes`` says how torch would run it now."""
        if (group := self._groups.get(id(weight))) and type(given) is torch.Tensor and given.numel():
            for layer, result in zip(group, _as_one(given, group), strict=True):
                self._ready[id(layer.weight)] = _Ready(modes, given, layer.bias, result)
                self.owed |= {id(layer.weight)} if result.requires_grad else set()
        self.owed -= {id(weight)} if torch.is_grad_enabled() else set()
        ready = self._ready.pop(id(weight), None)
        if ready is not None and ready.modes == modes and ready.given is given and ready.bias is bias:
            return ready.result
        return functional.linear(given, weight, bias)
