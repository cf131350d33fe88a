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

from nbperf._compat import autograd
from nbperf.observe.reachable_code import ReachableCode
from nbperf.observe.usercode import frames
from nbperf.speedups.calls import Call
from nbperf.tools.fast.run_state import RunState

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
#: Within one call, so many rows are compared with all others, in at most so many values of each and of all.
_PROBED_ROWS, _ROW_VALUES, _BATCH_VALUES = 5, 256, 2**20
#: So many calls are compared with their neighbours, each time that there is cause.
_COMPARED_CALLS, _MOST_SITES = 12, 256
#: It takes up to so many calls from one site to show finite differences.
_TELLING_CALLS = 3


def in_solver() -> bool:
    """Whether the caller runs for L-BFGS or one of SciPy's solvers."""
    return any(str(each.f_globals.get("__name__")).startswith(_SOLVERS) for each in frames(sys._getframe()))


def _call_site(running: list[FrameType]) -> Hashable:
    return tuple((id(each.f_code), each.f_lasti) for each in running)


def _some_of(tensor: torch.Tensor, most: int = _VALUES, whole_axes: int = 0) -> torch.Tensor:
    tensor = tensor.detach()
    while (shape := tensor.shape[whole_axes:]).numel() > most:
        tensor = tensor[(slice(None),) * (whole_axes + shape.index(max(shape))) + (slice(None, None, 3),)]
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


def near_rows(call: Call) -> str:
    """Why a call may not be rounded if its batch is a fine grid, or has each point beside a shifted one."""
    count = max((len(each) for each in call.tensors if each.is_floating_point() and each.dim() > 1), default=0)
    if count < 2 * _PROBED_ROWS:
        return ""
    gaps = []
    for tensor in (each for each in call.tensors if each.shape[:1] == (count,) and not each.is_complex()):
        rows = _some_of(tensor, min(_ROW_VALUES, max(4, _BATCH_VALUES // count)), 1).cpu().double().reshape(count, -1)
        apart = torch.stack([(rows - row).norm(dim=1) for row in rows[:: count // _PROBED_ROWS]])
        gaps.append((apart / apart.mean()).nan_to_num(0))
    gap = torch.stack(gaps).amax(0) if gaps else torch.zeros(1, 1, device="cpu")
    is_near = gap.where(gap > 0, math.inf).amin(1).median() < _NEAR
    return "the loop may take the difference of nearly the same rows of a batch" if is_near else ""


def _weights_now(module: torch.nn.Module) -> tuple[int, torch.Tensor] | None:
    """A change through ``.data`` leaves their versions alone, and that of a single value hardly moves their norms."""
    weights = [each for each in module.parameters() if type(each) is torch.nn.Parameter and each.is_floating_point()]
    norms = [each.detach() for each in weights if each.device == weights[0].device and each.element_size() > 1]
    return (sum(map(autograd.version, weights)), autograd.squared_norms(norms)) if norms else None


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
    updates: int
    weights: tuple[int, torch.Tensor] | None


class NearCalls:
    """The last calls of one module. Those whose differences count are told why."""

    def __init__(self) -> None:
        self._earlier: collections.deque[_Earlier] = collections.deque(maxlen=_EARLIER)
        self._has_repeated = False
        #: Whether two calls have had the same inputs with no update between them, so that the weights are worth a look.
        self._has_twins = False

    def _note_weights(self, now: _Earlier, shared: RunState) -> None:
        """Differences of losses need no gradients, and those of gradients come from ``autograd.grad``."""
        last = self._earlier[-1] if self._earlier else None
        counts = shared.picks_gradients if torch.is_grad_enabled() else last and last.step == now.step
        if not (last and counts and last.updates == now.updates and _gap(now.values, last.values) == 0):
            return
        self._has_twins, then = True, last.weights
        if then and now.weights and not (then[0] == now.weights[0] and then[1].tolist() == now.weights[1].tolist()):
            for each in (last, now):
                each.tell("the loop may take the difference of calls with nearly the same weights")

    def _note_pairs(self, now: _Earlier) -> bool:
        """Of the step's other calls. Without gradients, those from the same place are left to ``_note_jump``."""
        trains, is_related = torch.is_grad_enabled(), False
        for other in self._earlier:
            if (
                other.step == now.step
                and (trains or other.place != now.place)
                and (gap := _gap(now.values, other.values))
            ):
                is_related |= gap < _RELATED
                if gap < _NEAR:
                    other.tell(_NEAR_INPUTS)
                    now.tell(_NEAR_INPUTS)
        return is_related

    @staticmethod
    def _note_jump(before: _Earlier, last: _Earlier, now: _Earlier) -> bool:
        """Without gradients, calls from one place may be a sampler's steps or a video's frames. Those move evenly."""
        if not 0 < (gap := _gap(before.values, last.values)) < _RELATED:
            return False
        move = _gap(before.values, now.values) / gap
        if gap < _NEAR and not 1 < move < _JUMP:
            now.tell(_NEAR_INPUTS)
        return not 1 < move <= _EVEN

    def note(self, call: Call, shared: RunState, tell: Callable[[str], None]) -> bool:
        """Returns whether this step has had a call on related inputs."""
        ledger, trains = shared.ledger, torch.is_grad_enabled()
        values, running = list(map(_some_of, call.tensors)), ledger.running()
        weights = _weights_now(call.module) if self._has_twins else None
        now = _Earlier(values, ledger.backwards, _call_site(running), tell, ledger.updates, weights)
        is_related = self._note_pairs(now)
        *_, before, last = None, None, *(each for each in self._earlier if each.place == now.place)
        if not trains and before and last and before.step == now.step:
            is_related |= self._note_jump(before, last, now)
        if trains and last and last.step != now.step and not self._has_repeated and _gap(values, last.values) == 0:
            self._has_repeated = True
            if _compares(call.module, running):
                tell("the loop may compare its losses on one batch, which differ only slightly")
        self._note_weights(now, shared)
        self._earlier.append(now)
        return is_related

    def release(self) -> None:
        self._earlier.clear()


class DifferenceWatch:
    """Comparing waits for the GPU. So it is done at first, at a new call site, and while inputs are related."""

    def __init__(self, shared: RunState) -> None:
        self._shared, self._ledger, self._to_compare = shared, shared.ledger, _COMPARED_CALLS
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
                is_related = near.note(call, self._shared, tell)
            self._to_compare -= 1
            if self.is_at_new_site or (is_related and rounds):
                self.look_again()
