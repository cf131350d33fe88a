"""Noticing a loop that lives on small differences between a model's calls, which rounding would drown.

A check of one call cannot show that.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from nbperf.observe.usercode import frames
from nbperf.speedups.calls import Call

_SOLVERS = ("torch.optim.lbfgs", "scipy.optimize", "scipy.integrate")
#: A call is compared with so many before it, in at most so many values of each input.
_EARLIER, _VALUES = 6, 2048
#: Between inputs that differ by this share of their spread, bfloat16 puts the difference off by a tenth.
_NEAR = 0.04


def in_solver() -> bool:
    """Whether the caller runs for L-BFGS or one of SciPy's solvers."""
    return any(str(each.f_globals.get("__name__")).startswith(_SOLVERS) for each in frames(sys._getframe()))


def _some_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    while tensor.numel() > _VALUES:
        tensor = tensor[(slice(None),) * tensor.shape.index(max(tensor.shape)) + (slice(None, None, 3),)]
    return tensor.clone()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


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


class _Earlier(NamedTuple):
    values: list[torch.Tensor]
    place: object
    tell: Callable[[], None]


class NearCalls:
    """The calls of one module that no backward pass lies between. Those on nearly the same inputs are told so."""

    def __init__(self) -> None:
        self._earlier: collections.deque[_Earlier] = collections.deque(maxlen=_EARLIER)
        self._step: object = None

    def note(self, call: Call, step: object, place: object, tell: Callable[[], None]) -> None:
        """Without gradients, calls from one ``place`` are a sampler's steps or a video's frames."""
        if step != self._step or not any(each.is_floating_point() for each in call.tensors):
            self._step = step
            self._earlier.clear()
        values = list(map(_some_of, call.tensors))
        for other in (each for each in self._earlier if torch.is_grad_enabled() or each.place != place):
            for each in (values, other.values):  # This waits for the GPU, and so is left until there is a pair.
                each[:] = map(_on_host, each)
            if _are_near(values, other.values):
                other.tell()
                tell()
        self._earlier.append(_Earlier(values, place, tell))

    def release(self) -> None:
        self._earlier.clear()
