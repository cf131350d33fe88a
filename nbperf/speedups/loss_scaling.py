"""Loss scaling inside one module call, so that float16 shows neither in the loop nor in its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbperf._compat import autograd, modes
from nbperf._compat.dynamo import untraced
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.graphs.module_audit import Audited
from nbperf.speedups.graphs.module_graph import Substituting, gradients_of, outside_autocast, with_seeds
from nbperf.speedups.recipes import Recipe

Tensors = Sequence[torch.Tensor]
Gradients = Sequence[torch.Tensor | None]
_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-24, 2.0**40
#: The scale doubles after so many backward passes without an overflow.
_STEADY_PASSES = 200


def _are_finite(tensors: Gradients) -> bool:
    floats = [each.detach() for each in tensors if each is not None and each.is_floating_point()]
    return not floats or bool(autograd.squared_norms(floats).sum().isfinite())


class _Pass:
    """One call's forward pass."""

    def __init__(self, run: Callable[[Call], Any], call: Call, audited: Audited) -> None:
        self._call, self._audited, self._position = call, audited, audited.position()
        self.value = run(call)
        self.result, self.weights = Result(self.value), audited.guard.weights
        self.outputs = [each for each in self.result.tensors if each.requires_grad]

    def in_float32(self, given: Gradients) -> list[torch.Tensor | None]:
        """The weights' gradients, from making the call again as it is written."""
        with torch.enable_grad():
            weights = Substituting(self.weights)
        with self._audited.again(self._position), weights.active():
            again = Result(Recipe().run_again(self._call, given)).tensors
        outputs = [each for each, own in zip(again, self.result.tensors, strict=True) if own.requires_grad]
        roots, seeds = with_seeds(outputs, given)
        return gradients_of(roots, weights.views, seeds, create_graph=torch.is_grad_enabled())


class _Scaled(torch.autograd.Function):
    """Stands between a call's outputs and its weights, and runs the call's own backward pass inside its own."""

    @staticmethod
    def forward(context: Any, scale: LossScale, one: _Pass, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.scale, context.one = scale, one
        context.set_materialize_grads(False)
        context.save_for_backward(torch.empty(0, device="cpu"))
        return tuple(each.detach() for each in one.outputs)

    @staticmethod
    @untraced
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors  # Raises torch's own error on a second pass without retain_graph.
        with outside_autocast():
            found = context.scale.gradients(context.one, given)
        if not modes.backward_keeps_graph():
            context.one = None
        return None, None, *found


class LossScale:
    """A backward pass that overflows is run again with a lower scale, or at last in float32, so no step is skipped."""

    def __init__(self) -> None:
        self._value, self._steady = _FIRST, 0
        #: Whether a gradient has been finite in float32 alone.
        self.has_failed = False

    def run(self, run: Callable[[Call], Any], call: Call, audited: Audited) -> Any:
        """For a call whose inputs need no gradient. Raises ``OverflowError`` where the forward pass overflows."""
        one = _Pass(run, call, audited)
        if not _are_finite(one.result.tensors):
            raise OverflowError("its outputs were not finite")
        if not one.outputs:
            return one.value
        scaled = iter(_Scaled.apply(self, one, *one.weights))
        return one.result.on([next(scaled) if each.requires_grad else each for each in one.result.tensors])

    def gradients(self, one: _Pass, given: Gradients) -> list[torch.Tensor | None]:
        (roots, seeds), value = with_seeds(one.outputs, given), self._value
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        if any(map(modes.is_batched, seeds)):  # Their values cannot be looked at.
            return gradients_of(roots, one.weights, seeds, **options)
        while True:
            found = gradients_of(roots, one.weights, [each * value for each in seeds], **options)
            there = autograd.times([each for each in found if each is not None], 1 / value)
            if _are_finite(there) or not _are_finite(seeds):
                break
            if value <= _LEAST:  # The scale was not the cause, and stays as it was.
                self.has_failed |= _are_finite(found := one.in_float32(given))
                return found
            value /= 4
        self._value, self._steady = value, (self._steady if value == self._value else 0) + 1
        if self._steady >= _STEADY_PASSES and self._value < _MOST:
            self._value, self._steady = 2 * self._value, 0
        unscaled = iter(there)
        return [None if each is None else next(unscaled) for each in found]
