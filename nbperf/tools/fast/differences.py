"""Noticing a loop that lives on small differences between a model's calls, which rounding would drown.

A check of one call cannot show that.
"""

from __future__ import annotations

import collections
import dis
import math
import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import NamedTuple

import torch

from nbperf.observe.reachable_code import ReachableCode
from nbperf.observe.usercode import frames
from nbperf.speedups.calls import Call
from nbperf.tools.fast.ledger import Ledger

_SOLVERS = ("torch.optim.lbfgs", "scipy.optimize", "scipy.integrate")
_COMPARING = ("ReduceLROnPlateau", "EarlyStopping")
_NEAR_INPUTS = "the loop may take the difference of calls on nearly the same inputs"
#: A call is compared with so many before it, in at most so many values of each input.
_EARLIER, _VALUES = 6, 2048
#: Between inputs that differ by this share of their spread, bfloat16 puts the difference off by a tenth.
_NEAR = 0.04
#: Inputs that are closer than this belong together, and a step that shrinks may yet bring them near.
_RELATED = 0.5
#: Two even moves cover at most so many times the first, and a jump to another point at least so many.
_EVEN, _JUMP = 2.5, 10
#: So many calls are compared with their neighbours, each time that there is cause.
_COMPARED_CALLS, _MOST_SITES = 12, 256
#: It takes up to so many calls from one site to show finite differences.
_TELLING_CALLS = 3


def in_solver() -> bool:
    """Whether the caller runs for L-BFGS or one of SciPy's solvers."""
    return any(str(each.f_globals.get("__name__")).startswith(_SOLVERS) for each in frames(sys._getframe()))


def _call_site(running: list[FrameType]) -> Hashable:
    return tuple((id(each.f_code), each.f_lasti) for each in running)


def _some_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    while tensor.numel() > _VALUES:
        tensor = tensor[(slice(None),) * tensor.shape.index(max(tensor.shape)) + (slice(None, None, 3),)]
    return tensor.clone()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def _gap(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    """The largest difference between two calls' inputs, as a share of their spread."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return math.inf
    for each in (first, second):  # This waits for the GPU, and so is left until there is a pair.
        each[:] = map(_on_host, each)
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if not (a.dtype == b.dtype and torch.equal(a, b))]
    if not all(each.is_floating_point() for pair in pairs for each in pair):
        return math.inf
    return max((float((a - b).norm() / ((a - a.mean()).norm() or a.norm())) for a, b in pairs), default=0.0)


def _compares(module: torch.nn.Module, running: list[FrameType]) -> bool:
    """Whether the code around a module may ask which of two losses is less."""
    outside = ReachableCode(running=running)
    steps = (each for code in outside.codes - ReachableCode(module).codes for each in dis.get_instructions(code))
    asks = any(each.opname == "COMPARE_OP" and each.argval in ("<", "<=", ">", ">=") for each in steps)
    return asks or any(each.__name__ in _COMPARING for each in outside.classes)


class _Earlier(NamedTuple):
    values: list[torch.Tensor]
    step: object
    place: object
    tell: Callable[[str], None]


class NearCalls:
    """The last calls of one module. Those whose differences count are told why."""

    def __init__(self) -> None:
        self._earlier: collections.deque[_Earlier] = collections.deque(maxlen=_EARLIER)
        self._has_repeated = False

    def note(self, call: Call, ledger: Ledger, tell: Callable[[str], None]) -> bool:
        """Returns whether this step has had a call on related inputs."""
        values, step, trains = list(map(_some_of, call.tensors)), ledger.backwards, torch.is_grad_enabled()
        place = _call_site(running := ledger.running())
        is_related = False
        for other in self._earlier:
            if other.step == step and (trains or other.place != place) and (gap := _gap(values, other.values)):
                is_related |= gap < _RELATED
                if gap < _NEAR:
                    other.tell(_NEAR_INPUTS)
                    tell(_NEAR_INPUTS)
        *_, before, last = None, None, *(each for each in self._earlier if each.place == place)
        # Without gradients, calls from one place may be a sampler's steps or a video's frames. Those move on evenly.
        if not trains and before and last and before.step == step:
            gap = _gap(before.values, last.values)
            move = _gap(before.values, values) / gap if 0 < gap < _RELATED else _EVEN
            is_related |= not 1 < move <= _EVEN
            if gap < _NEAR and not 1 < move < _JUMP:
                tell(_NEAR_INPUTS)
        if trains and last and last.step != step and not self._has_repeated and _gap(values, last.values) == 0:
            self._has_repeated = True
            if _compares(call.module, running):
                tell("the loop may compare its losses on one batch, which differ only slightly")
        self._earlier.append(_Earlier(values, step, place, tell))
        return is_related

    def release(self) -> None:
        self._earlier.clear()


class DifferenceWatch:
    """Comparing waits for the GPU. So it is done at first, at a new call site, and while inputs are related."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._to_compare = ledger, _COMPARED_CALLS
        self._sites: collections.Counter[Hashable] = collections.Counter()
        #: Whether too little is known yet of the place that the last call has come from.
        self.is_at_new_site = False

    def look_again(self) -> None:
        self._to_compare = _COMPARED_CALLS

    def note(self, call: Call, near: NearCalls, tell: Callable[[str], None], *, rounds: bool) -> None:
        """Of each of one kind of call. ``rounds`` says whether it is about to be rounded."""
        self.is_at_new_site = False
        if (rounds or self._to_compare) and len(self._sites) < _MOST_SITES:
            self._sites[site := _call_site(self._ledger.running())] += 1
            self.is_at_new_site = rounds and self._sites[site] <= _TELLING_CALLS
        if self.is_at_new_site or self._to_compare:
            with self._ledger.spending():
                is_related = near.note(call, self._ledger, tell)
            self._to_compare -= 1
            if self.is_at_new_site or (is_related and rounds):
                self.look_again()
