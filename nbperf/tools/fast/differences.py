"""Noticing a loop that lives on small differences between a model's calls, which rounding would drown.

A check of one call cannot show that.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable

import torch

from nbperf.observe.usercode import frames
from nbperf.speedups.calls import Call

_SOLVERS = ("torch.optim.lbfgs", "scipy.optimize", "scipy.integrate")
#: A call is compared with so many before it, in about so many values of each input.
_EARLIER, _VALUES = 6, 1024
#: Between inputs that differ by this share of their spread, bfloat16 puts the difference off by a tenth.
_NEAR = 0.04


def in_solver() -> bool:
    """Whether the caller runs for L-BFGS or one of SciPy's solvers."""
    return any(str(each.f_globals.get("__name__")).startswith(_SOLVERS) for each in frames(sys._getframe()))


def _some_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: max(1, len(flat) // _VALUES) | 1].clone()


def _are_near(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    if [(each.shape, each.dtype) for each in first] != [(each.shape, each.dtype) for each in second]:
        return False
    differs = False
    for a, b in zip(first, second, strict=True):
        if not torch.equal(a, b):
            differs = True
            if not (a.is_floating_point() and (a - b).norm() < _NEAR * ((a - a.mean()).norm() or a.norm())):
                return False
    return differs


class NearCalls:
    """The calls of one module that no backward pass lies between. Those on nearly the same inputs are told so."""

    def __init__(self) -> None:
        self._earlier: collections.deque[tuple[list[torch.Tensor], Callable[[], None]]] = collections.deque(
            maxlen=_EARLIER
        )
        self._step: object = None

    def note(self, call: Call, step: object, tell: Callable[[], None]) -> None:
        if step != self._step or not any(each.is_floating_point() for each in call.tensors):
            self._step = step
            self._earlier.clear()
        values = list(map(_some_of, call.tensors))
        for others, tell_other in self._earlier:
            for each in (values, others):  # This waits for the GPU, and so is left until there is a pair.
                each[:] = [one.cpu() for one in each]
            if _are_near(values, others):
                tell_other()
                tell()
        self._earlier.append((values, tell))

    def release(self) -> None:
        self._earlier.clear()
