"""A live call that is kept for trials, with what the loop then does with its outputs."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from nbperf._compat import autograd, modes
from nbperf.speedups import angles, domain_errors
from nbperf.speedups.calls import Call, Result
from nbperf.tools.fast.run_state import RunState

#: A call's outputs that get no gradient within this many further calls get none.
_PATIENCE_CALLS = 8


class OutputUse:
    """The functions between a call's outputs and the loss that rounding would harm.

    It is in a hook, and so must hold neither the run nor a node: the collector cannot see a cycle through a hook.
    """

    def __init__(self, shared: RunState) -> None:
        self.periodic: set[str] = set()
        self.at_edge: set[str] = set()
        self._roots, self._ledger = shared.backward_roots, weakref.ref(shared.ledger)
        self._pass: int | None = None

    def follow(self, output: torch.Tensor) -> None:
        """One that is a clone."""
        node: Any = output.grad_fn
        node.metadata[id(self)] = True
        autograd.on_gradient(output, self._note)

    def _is_output(self, node: Any) -> bool:
        return autograd.kind_of(node) == "Clone" and id(self) in node.metadata

    def _note(self, gradient: object) -> None:
        """Once in a backward pass, for all outputs."""
        if (ledger := self._ledger()) is None or self._pass == ledger.backwards:
            return
        self._pass, roots = ledger.backwards, [getattr(each, "grad_fn", None) for each in self._roots]
        with ledger.spending():
            self.periodic |= angles.on_the_way(roots, self._is_output)
            self.at_edge.add(domain_errors.behind(roots, self._is_output, is_end=self._is_output))


class Sample:
    """A call's inputs, and the gradients that its outputs then got. Their ``use`` counts only where ``may_round``."""

    def __init__(self, call: Call, number: int, shared: RunState, *, may_round: bool) -> None:
        self._number, self._shared, self._may_round = number, shared, may_round
        self.call = call.on([each.detach().clone().requires_grad_(each.requires_grad) for each in call.tensors])
        self.gradients: dict[int, torch.Tensor] = {}
        self.live: list[bool] = []
        self.use = OutputUse(shared)

    def watch(self, value: Any) -> Any:
        """The call's result, with outputs of its own: one that is used for another gets gradients from there too."""
        result = Result(value)
        self.live = [each.requires_grad for each in result.tensors]
        outputs = [each.clone() if each.requires_grad else each for each in result.tensors]
        for index, each in enumerate(outputs):
            if each.requires_grad:
                if self._may_round:
                    self.use.follow(each)
                autograd.on_gradient(each, _note, self.gradients, index)
        return result.on(outputs) if any(self.live) else value

    def is_complete(self, calls: int) -> bool:
        """Whether its backward pass has run or none is to come, now that there have been so many calls."""
        return bool(self.gradients) or not any(self.live) or calls > self._number + _PATIENCE_CALLS

    @property
    def wanted(self) -> list[bool]:
        return [index in self.gradients for index in range(len(self.live))]

    @property
    def is_finite(self) -> bool:
        """A loss scale may have overflowed."""
        return all(math.isfinite(each.sum(dtype=torch.float32)) for each in self.gradients.values())

    def check_its_use(self) -> None:
        """Raises ``RoundedAngle``."""
        later = self.use.periodic if self.gradients else {""}
        angles.check_outside(self.call.module, later, self._shared.ledger.running())


def _note(found: dict[int, torch.Tensor], index: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None and index not in found and not modes.is_batched(gradient):
        found[index] = gradient.detach().clone()
