"""The memory that a step would take, from running its model calls on tensors that have only shapes."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint

from nbperf._compat import autograd
from nbperf._compat.memory import ShapesOnly
from nbperf._compat.patching import Patches
from nbperf.allocations.model_calls import UNKNOWN, ModelCall, Shape
from nbperf.speedups.guard.call_trace import CallTrace, Strayed
from nbperf.speedups.guard.guard import Guard, Limits

_MOST_ITEMS = 1_000_000


@dataclass(frozen=True)
class Change:
    batch: int | None = None
    autocast: torch.dtype | None = None
    no_grad: bool = False
    checkpointed: Sequence[nn.Module] = ()


@dataclass(frozen=True)
class Simulated:
    #: Above the weights, their gradients and the batch as it was.
    peak: int
    #: What the forward pass keeps, by the id of the innermost module that made it.
    activations: collections.Counter[int]


def batch_size(calls: Sequence[ModelCall]) -> int:
    return next((each.size[0] for call in calls for each in call.leaves if isinstance(each, Shape) and each.size), 0)


def _loss(result: object) -> torch.Tensor | None:
    """The model's own, or one that takes as much memory as a cross-entropy does."""
    live = [each for each in autograd.tensors_in(result) if each.requires_grad]
    own = [each for each in live if not each.dim()]
    if own or not live:
        return own[0] if own else None
    scores = live[0].reshape(-1, live[0].shape[-1]).float()
    return functional.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.long))


@contextlib.contextmanager
def _leaving_no_trace(models: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """The models' Python runs for real. What it sets is put back, and it is stopped before any other effect."""
    guard = Guard([("model", each) for each in models], Limits(_MOST_ITEMS, 0, device.type))
    streams = random.getstate(), np.random.get_state(legacy=False)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(),
            torch.compiler.set_stance("force_eager"),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        guard.restore()
        random.setstate(streams[0])
        np.random.set_state(streams[1])


class _Step:
    def __init__(self, calls: Sequence[ModelCall], device: torch.device, change: Change) -> None:
        self._calls, self._device, self._change = calls, device, change
        self._running: list[int] = []
        self._makers: dict[int, int] = {}
        self._mode = ShapesOnly(device, self._on_new)

    def _on_new(self, key: int, size: int) -> None:
        self._makers[key] = self._running[-1] if self._running else 0

    def _argument(self, leaf: Any) -> Any:
        if not isinstance(leaf, Shape):
            return leaf
        size = list(leaf.size)
        if self._change.batch and size[:1] == [batch_size(self._calls)]:
            size[0] = self._change.batch
        return torch.empty(size, dtype=leaf.dtype, device=leaf.device).requires_grad_(leaf.requires_grad)

    def _call(self, call: ModelCall, model: nn.Module) -> Any:
        leaves, dtype = list(map(self._argument, call.leaves)), self._change.autocast or call.autocast
        args, kwargs = (leaves, {}) if call.structure is None else autograd.unflatten(leaves, call.structure)
        with (
            torch.set_grad_enabled(call.with_gradients and not self._change.no_grad),
            torch.autocast(self._device.type, dtype, enabled=dtype is not None),
        ):
            return leaves, model(*args, **kwargs)

    def _enter(self, module: nn.Module, args: object) -> None:
        self._running.append(id(module))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def run(self, models: Sequence[nn.Module]) -> Simulated:
        mode = self._mode
        with (
            Patches() as patches,
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            mode.active(),
            CallTrace(stops_at_effects=True).active(),
        ):
            for block in self._change.checkpointed:
                recomputed = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
                patches.set(vars(block), "forward", recomputed)
            results = [self._call(call, model) for call, model in zip(self._calls, models, strict=True)]
            activations: collections.Counter[int] = collections.Counter()
            for key, size in mode.live.items():
                activations[self._makers[key]] += size
            with torch.enable_grad():
                losses = list(filter(lambda each: each is not None, (_loss(result) for _, result in results)))
            weights = {id(each): each for model in models for each in model.parameters() if each.requires_grad}
            if losses and weights and any(call.training for call in self._calls):
                _leave_out_gradients(mode, losses, set(weights))
                torch.autograd.grad(losses, list(weights.values()), allow_unused=True)  # type: ignore[arg-type]
        return Simulated(mode.peak, activations)


def _leave_out_gradients(mode: ShapesOnly, losses: Sequence[Any], weights: set[int]) -> None:
    """Training adds each to the one that is there already, where ``autograd.grad`` keeps them all."""

    def discount(places: list[int], gradients: Sequence[torch.Tensor | None], _: object) -> None:
        for each in filter(lambda each: each is not None and not each.is_sparse, (gradients[i] for i in places)):
            mode.forget(each)  # type: ignore[arg-type]

    pending, seen = [each.grad_fn for each in losses], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            before = [each for each, _ in node.next_functions]
            pending += before
            if places := [i for i, each in enumerate(before) if id(getattr(each, "variable", None)) in weights]:
                node.register_hook(functools.partial(discount, places))


def simulate(calls: Sequence[ModelCall], device: torch.device, change: Change) -> Simulated | None:
    """``None`` where a model's work depends on values, or on arguments that are no tensors."""
    models = [model for call in calls if (model := call.model()) is not None]
    if not calls or len(models) < len(calls) or any(each is UNKNOWN for call in calls for each in call.leaves):
        return None
    if not CallTrace.is_possible():
        return None
    try:
        with _leaving_no_trace(models, device):
            return _Step(calls, device, change).run(models)
    except (Exception, Strayed):
        return None
