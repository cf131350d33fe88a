"""Fused attention and compiled code have no second derivative. A loop that asks for one gets it all the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbperf._compat import autograd, graphs, modes
from nbperf._compat.dynamo import untraced
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.graphs.module_audit import Audited
from nbperf.speedups.graphs.module_graph import Substituting, as_they_were, gradients_of, outside_autocast, with_seeds
from nbperf.speedups.recipes import Recipe

Tensors = Sequence[torch.Tensor]


class _Pass:
    """A forward pass whose autograd graph ends at the call's inputs."""

    def __init__(self, recipe: Recipe, call: Call, audited: Audited, wanted: Sequence[bool]) -> None:
        self._recipe, self._call, self._audited, self._wanted = recipe, call, audited, wanted
        self._position = audited.position()
        self._casts = torch.get_autocast_dtype(graphs.DEVICE), torch.is_autocast_enabled(graphs.DEVICE)
        self._versions = list(map(autograd.version, call.tensors))
        self._inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in call.tensors]
        self.result = Result(recipe.run(call.on(self._inputs)))

    def _again(self, given: Sequence[torch.Tensor | None]) -> tuple[Tensors, Tensors]:
        audited = self._audited
        with torch.enable_grad():
            inputs = as_they_were(self._call.tensors, self._versions, [each.detach() for each in self._inputs])
            weights = Substituting(audited.guard.weights)
        with audited.again(self._position), torch.autocast(graphs.DEVICE, *self._casts), weights.active():
            return Result(self._recipe.run_again(self._call.on(inputs), given)).tensors, [*inputs, *weights.views]

    def gradients(self, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        creates = torch.is_grad_enabled()
        # For other outputs, compiled code could give a weight zeros in place of no gradient.
        as_checked = not self._recipe.compiled or [each is not None for each in given] == list(self._wanted)
        outputs: Tensors
        inputs: Tensors
        if as_checked and not creates and not any(modes.is_batched(each) for each in given if each is not None):
            outputs, inputs = self.result.tensors, [*self._inputs, *self._audited.guard.weights]
        else:
            outputs, inputs = self._again(given)
        roots, seeds = with_seeds(outputs, given)
        with self._recipe.settings(), outside_autocast():
            keeps = creates or modes.backward_keeps_graph()
            return gradients_of(roots, inputs, seeds, create_graph=creates, retain_graph=keeps)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, one: _Pass, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.one, outputs = one, [each.detach() for each in one.result.tensors]
        context.set_materialize_grads(False)
        context.save_for_backward(torch.empty(0, device="cpu"))
        pairs = zip(outputs, one.result.tensors, strict=True)
        context.mark_non_differentiable(*(each for each, own in pairs if not own.requires_grad))
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors  # Raises torch's own error on a second pass without retain_graph.
        found = context.one.gradients(given)
        if not modes.backward_keeps_graph():
            context.one = None
        return None, *found


def run(recipe: Recipe, audited: Audited, wanted: Sequence[bool], call: Call) -> Any:
    """Make a call under a recipe. A backward pass that its kernels cannot make runs it again."""
    if not (recipe.attention or recipe.compiled) or not torch.is_grad_enabled():
        return recipe.run(call)
    one = _Pass(recipe, call, audited, wanted)
    return one.result.on(_Node.apply(one, *call.tensors, *audited.guard.weights))
