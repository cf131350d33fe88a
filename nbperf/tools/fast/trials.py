"""Running a module on a batch that it has had, to check and time a speed-up. Nothing is left of such a run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from time import perf_counter as clock
from typing import Any, NamedTuple

import torch

from nbperf._compat import autograd, cuda
from nbperf._compat.interrupts import deferred
from nbperf.hardware import machine
from nbperf.measure import agreement, distance
from nbperf.measure.same_draws import same_draws, without_dropout
from nbperf.speedups import angles, domain_errors
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.graphs.module_audit import Audited
from nbperf.speedups.graphs.module_graph import gradients_of, outside_autocast
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.loss_scaling import LossScale
from nbperf.speedups.padding import Padding
from nbperf.speedups.recipes import Recipe, fresh_casts
from nbperf.tools.fast.drift import offset_columns
from nbperf.tools.fast.sample import Sample

Run = Callable[[Call], Any]
#: A run is timed up to three times, until so long has gone by or two differ by less than this factor.
#: The first may have had to ask the driver for memory.
_TIMING_S, _ALIKE = 0.06, 1.1
#: The GPU sets the pace where the host is done launching within this share of a run.
_LAUNCH_SHARE = 0.7
_LAG_S = 0.002
#: So few are compared on the host, since the first use of each kernel on a GPU takes up to 50 ms.
_FEW_VALUES = 2**15
SENSITIVE = "the model is so sensitive to rounding that no check could vouch for it yet"


class Timing(NamedTuple):
    total_s: float
    launch_s: float
    #: About the memory that it needs: twice its weights, and twice what its forward pass keeps.
    bytes: int = 0

    @property
    def gpu_bound(self) -> bool:
        return self.launch_s < _LAUNCH_SHARE * self.total_s

    @property
    def gpu_lags(self) -> bool:
        """The host can be only so many kernels ahead, so a long run may be bound by the GPU without ``gpu_bound``."""
        return self.gpu_bound or self.total_s - self.launch_s > _LAG_S


@dataclass
class Outcome:
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]
    #: How it has changed them, where that is to be compared.
    buffers: list[torch.Tensor] = field(default_factory=list)

    def distance(self, what: str, other: Outcome) -> float:
        if what == "buffers":
            changes = zip(self.buffers, other.buffers, strict=True)
            return max((distance.between_whole([a], [b]) for a, b in changes), default=0.0)
        if what == "gradients":
            return distance.between_whole(self.gradients, other.gradients)
        if [(each.shape, each.dtype) for each in self.outputs] != [(each.shape, each.dtype) for each in other.outputs]:
            return float("inf")
        pairs = [(a, b) for a, b in zip(self.outputs, other.outputs, strict=True) if a.is_floating_point()]
        if not pairs:  # An index may flip on a tie, so indices count only where there is nothing else.
            samples = zip(map(distance.sample, self.outputs), map(distance.sample, other.outputs), strict=True)
            return max((int((a != b).sum()) / max(1, len(a)) for a, b in samples), default=0.0)
        pairs = [(a.cpu(), b.cpu()) if a.numel() < _FEW_VALUES else (a, b) for a, b in pairs]
        # A prediction of 1000 ± 1 is judged by the 1, also beside others.
        pairs += [(a[..., column], b[..., column]) for a, b in pairs for column in offset_columns(a)]
        centres = [a.nan_to_num(0, 0, 0).mean() if a.numel() > 1 and a.std() > 0 else 0 for a, _ in pairs]
        found = (
            distance.between_whole([a - centre], [b - centre]) for (a, b), centre in zip(pairs, centres, strict=True)
        )
        return max(found, default=0.0)


def timed(run: Callable[..., object], *args: Any) -> Timing:
    """From an idle GPU to an idle GPU."""
    machine.synchronize()
    began = clock()
    run(*args)
    launched = clock()
    machine.synchronize()
    return Timing(clock() - began, launched - began)


def _is_enough(times: list[float]) -> bool:
    return len(times) > 2 or sum(times) >= _TIMING_S or (len(times) == 2 and max(times) < _ALIKE * min(times))


class Trials:
    def __init__(self, sample: Sample, audited: Audited, scale: LossScale) -> None:
        self.sample, self._audited, self._scale = sample, audited, scale
        self._activation_bytes = 0
        #: Whether the check of 16 bits has found a sine that it did not reach.
        self.has_other_angles = False

    def _pass(self, run: Run, recipe: Recipe, watched: bool) -> Outcome:
        sample, device = self.sample, self._audited.device
        before = None if self._activation_bytes else cuda.reserved_and_allocated(device.index)[1]
        with CallTrace(within=self._audited.trace).active() if watched else contextlib.nullcontext():
            value = self._scale.run(run, sample.call, self._audited) if recipe.scales else run(sample.call)
        if before is not None:
            self._activation_bytes = max(1, cuda.reserved_and_allocated(device.index)[1] - before)
        outputs = Result(value).tensors
        roots, seeds = [outputs[index] for index in sample.gradients], list(sample.gradients.values())
        with recipe.settings(), outside_autocast():
            found = gradients_of(roots, [*sample.call.tensors, *self._audited.weights], seeds) if roots else []
        return Outcome([each.detach() for each in outputs], found)

    def outcome(self, recipe: Recipe, run: Run | None = None) -> Outcome:
        """Without ``run``, it raises ``Strayed`` before Python that the audit has not seen."""
        with self._audited.restoring(), fresh_casts():
            return self._pass(run or recipe.run, recipe, watched=run is None)

    def timing(self, recipe: Recipe, run: Run | None = None, *, least: int = 1) -> Timing:
        found: list[Timing] = []
        self._activation_bytes = 0
        while len(found) < least or not _is_enough([each.total_s for each in found]):
            with self._audited.restoring(), fresh_casts():
                found.append(timed(functools.partial(self._pass, watched=False), run or recipe.run, recipe))
        size = 2 * (self._activation_bytes + sum(each.nbytes for each in self._audited.weights))
        return sorted(found)[(len(found) - 1) // 2]._replace(bytes=size)

    @contextlib.contextmanager
    def _rounded(self, precision: str) -> Iterator[None]:
        weights = [each.data for each in self._audited.guard.tensors if isinstance(each, torch.nn.Parameter)]
        copies = [each.clone() for each in weights]
        try:
            distance.disturb(weights, precision, seed=0)
            yield
        finally:
            with deferred():
                autograd.copy_all([weights] * bool(weights), [copies] * bool(weights))

    def _comparable(self, recipe: Recipe, run: Run | None = None, *, drops: bool = True) -> Outcome:
        if not self._audited.draws:
            return self.outcome(recipe, run)
        with same_draws(set()), contextlib.nullcontext() if drops else without_dropout():
            return self.outcome(recipe, run or recipe.run)

    def _with_buffers(self, recipe: Recipe) -> Outcome:
        state = [each for group in self._audited.state for each in group]
        before = [each.clone() for each in state]
        with self._audited.restoring(), fresh_casts(), cuda.as_if_capturing():
            outcome = self._pass(recipe.run, recipe, watched=False)
            changes = [now.double() - then.double() for now, then in zip(state, before, strict=True)]
        return replace(outcome, buffers=[each.nan_to_num(0, 0, 0) for each in changes])

    def _disagreement(self, reference: Callable[[], Outcome], other: Outcome, precision: str, as_is: str = "") -> str:
        """``as_is`` is the reference's precision. A model may be as far from itself as its own rounding puts it."""

        @functools.cache
        def rounded() -> Outcome:
            with self._rounded(precision):
                return reference()

        expected = reference()
        for what in ("outputs", "gradients", "buffers"):
            is_index = what == "outputs" and not any(each.is_floating_point() for each in expected.outputs)
            with_rounding = (expected.distance(what, rounded()) for _ in range(not is_index))
            result = agreement.check(what, expected.distance(what, other), precision, with_rounding)
            if result.error is None:
                return f"its {what} were not finite, or not of the same kind"
            if not (result.holds and (result.telling or (precision == as_is and result.is_slight))):
                return f"its {what} were off by {result.error:.0%}"
        return ""

    def _precision(self, recipe: Recipe) -> str:
        tensors = [*self.sample.call.tensors, *self._audited.guard.tensors]
        return agreement.coarsest([recipe.precision, distance.precision_of(tensors, self._audited.convolves)])

    def too_sensitive(self, recipe: Recipe) -> str:
        """Whether no check could vouch for 16 bits, found without loading their kernels. Batch norm does that."""
        layers = self._audited.guard.modules
        if recipe.dtype is None or recipe.compiled or not any("BatchNorm" in type(each).__name__ for each in layers):
            return ""
        expected = self._comparable(Recipe())
        with self._rounded(recipe.precision):
            moved = expected.distance("gradients", self._comparable(Recipe()))
        return "" if agreement.check("gradients", moved, recipe.precision, [moved]).telling else SENSITIVE

    def domain_error(self) -> str:
        """Why rounding could make a function in the call fail, or nothing."""
        if not self._audited.has_edges:
            return ""
        with self._audited.trial():
            return domain_errors.reason([domain_errors.inside(self.sample.call.run)])

    def recipe_disagreement(self, recipe: Recipe) -> str:
        """Why a recipe cannot be vouched for, or nothing. Raises ``RoundedAngle``."""
        source, precision = replace(recipe, compiled=None), self._precision(recipe)
        if recipe.dtype and not self._audited.takes_16_bits:  # On a line that has not run before.
            return "it would round a probability to 0 or 1"
        if recipe.dtype:
            call = self.sample.call
            with self._audited.restoring(), fresh_casts():
                self.has_other_angles = angles.check_inside(call.module, lambda: source.run(call), self._audited)
        if recipe.rounds:  # TF32 too, since no comparison sees what follows the call.
            self.sample.check_its_use()
        as_is = self._precision(Recipe())
        comparable = functools.partial(self._comparable, drops=not recipe.attention)
        why = self._disagreement(lambda: comparable(Recipe()), comparable(source), precision, as_is) if source else ""
        if why or not recipe.compiled:
            return why
        return self._disagreement(lambda: self._with_buffers(source), self._with_buffers(recipe), precision, precision)

    def padding_disagreement(self, padding: Padding) -> str:
        """In the model's own precision, in which even a slight leak of the padding shows."""
        padding.hide_ends(self.sample.call)
        with self._audited.trial():
            padding.learn(self.sample.call)
        comparable = functools.partial(self._comparable, Recipe(), drops=False)
        padded = comparable(padding.run)
        return self._disagreement(lambda: comparable(Call.run), padded, self._precision(Recipe()))

    def graph_disagreement(self, recipe: Recipe, graph: Run) -> str:
        """A graph draws the same random numbers as the code that it stands for."""
        reference = cuda.as_if_capturing()(functools.partial(self.outcome, recipe, recipe.run))
        return self._disagreement(reference, self.outcome(recipe, graph), self._precision(recipe))
