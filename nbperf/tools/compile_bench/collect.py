"""Recording the outputs and gradients of a variant's first step, and comparing them with eager's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbperf._compat import autograd, cuda, modes
from nbperf._compat.dynamo import untraced
from nbperf.measure import agreement, distance
from nbperf.measure.agreement import Agreement

#: An output with fewer values says nothing where the two sides drew different random numbers.
_FEWEST_RANDOM_VALUES = 32


def _random_state() -> list[bytes]:
    return [each.get_state().numpy().tobytes() for each in (torch.default_generator, *cuda.generators())]


@dataclass
class Capture:
    """The outputs of each target's first call, and the weights' gradients after the first backward pass."""

    weights: Sequence[torch.Tensor]
    #: Makes this run one of eager's comparisons with itself: 0 for rounding alone, others for other draws too.
    seed: int | None = None
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: list[torch.Tensor] = field(default_factory=list)
    precision: str = "float64"
    #: The generators' states after each call that drew random numbers.
    draws: list[list[bytes]] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    def _note_precision(self, tensors: Sequence[torch.Tensor]) -> None:
        now = distance.precision_of(tensors, any(weight.dim() > 2 for weight in self.weights)) if tensors else ""
        self.precision = agreement.coarsest([now, self.precision])

    def around(self, function: Callable[..., Any], *, takes_model: bool) -> Callable[..., Any]:
        def captured(*args: Any, **kwargs: Any) -> Any:
            if id(captured) in self._seen or self.gradients or modes.is_tracing():
                return function(*args, **kwargs)
            if takes_model:
                self.weights = [*self.weights, *args[0].parameters()]
            self._note_precision([*self.weights[:8], *autograd.tensors_in((args, kwargs))])
            if self.seed is not None and not self._seen:
                if self.seed:
                    torch.manual_seed(self.seed)
                distance.disturb(self.weights, self.precision, self.seed)
            self._seen.add(id(captured))
            before = _random_state()
            result = function(*args, **kwargs)
            if (after := _random_state()) != before:
                self.draws.append(after)
            tensors = autograd.tensors_in(result)
            self._note_precision(tensors)
            # An index such as an argmax may flip on a tie, so whole numbers count only where there is nothing else.
            self.outputs += map(
                distance.sample, [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
            )
            return result

        return captured

    @untraced
    def after_backward(self) -> None:
        if not self.gradients:
            grads = [weight.grad for weight in self.weights]
            if any(grad is not None for grad in grads):
                self.gradients = list(map(distance.sample, grads))


def _output_distance(reference: Capture, other: Capture, fewest_values: int) -> float:
    """Each output by itself, so that a wrong loss cannot hide beside large logits."""
    if len(reference.outputs) != len(other.outputs):
        return math.inf
    pairs = zip(reference.outputs, other.outputs, strict=True)
    return max((distance.between([a], [b]) for a, b in pairs if len(a) >= fewest_values), default=0.0)


def _gradient_distance(reference: Capture, other: Capture, fewest_values: int) -> float:
    return distance.between(reference.gradients, other.gradients)


def compare(reference: Capture, disturbed: Sequence[Capture], variant: Capture) -> tuple[Agreement, ...]:
    """``disturbed`` has the run with other rounding, and then those with other draws."""
    measures = {"outputs": _output_distance} if reference.outputs else {}
    if reference.gradients:
        measures["gradients"] = _gradient_distance

    def distances(runs: Sequence[Capture], measure: Callable[..., float], fewest: int) -> Iterator[float]:
        return (measure(reference, each, fewest) for each in runs)

    # Equal states prove little on CUDA, where they only count the draws. Results much closer than two draws are do.
    own_draws = bool(reference.draws and variant.draws) and (
        reference.draws != variant.draws
        or any(
            2 * each(reference, variant, 0) > agreement.largest(distances(disturbed[1:], each, 0))
            for each in measures.values()
        )
    )
    fewest = _FEWEST_RANDOM_VALUES if own_draws else 0
    if all(len(output) < fewest for output in reference.outputs):
        measures.pop("outputs", None)
    return tuple(
        agreement.check(
            what,
            measure(reference, variant, fewest),
            reference.precision,
            distances(disturbed[:1], measure, fewest),
            distances(disturbed[1:], measure, fewest) if own_draws else None,
        )
        for what, measure in measures.items()
    )
