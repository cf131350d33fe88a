"""Gradient clipping in one piece. A graph leaves a model's gradients side by side, where one kernel covers them all."""

from __future__ import annotations

import functools
import itertools
import operator
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from types import SimpleNamespace
from typing import Any

import torch

from nbperf._compat import updates
from nbperf._compat.patching import Patches
from nbperf.tools.fast.ledger import OPTIMIZERS, Ledger

CLIPPING = "clipping in one piece"
#: Fewer gradients gain nothing.
_FEWEST = 8
#: So many calls of each half are timed as written.
_PLAIN_CALLS = 3
_DESCRIPTION = operator.attrgetter("__class__", "layout", "dtype", "requires_grad")
_ORDINARY = {(torch.Tensor, torch.strided, torch.float32, False)}


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A flat view of exactly these tensors' values, if they fill one block of memory between them."""
    if len(tensors) < _FEWEST or set(map(_DESCRIPTION, tensors)) != _ORDINARY:
        return None
    block = tensors[0].untyped_storage()
    if sum(sizes := [each.nbytes for each in tensors]) != block.nbytes():
        return None
    starts, ordered = zip(*sorted(zip(map(torch.Tensor.data_ptr, tensors), sizes, strict=True)), strict=True)
    fills = tuple(itertools.accumulate(ordered[:-1], initial=block.data_ptr())) == starts
    fills = fills and all(map(torch.Tensor.is_contiguous, tensors))
    return tensors[0].as_strided((block.nbytes() // tensors[0].itemsize,), (1,), 0) if fills else None


def _total_norm(tensors: Any, norm_type: Any = 2.0, *rest: Any) -> tuple[Any, ...] | None:
    flat = joined(tensors) if type(tensors) is list and float(norm_type) > 0 else None
    return None if flat is None else ([flat], norm_type, *rest[:1], False)


def _scaling(weights: Any, *rest: Any) -> tuple[Any, ...] | None:
    gradients = [each.grad for each in weights] if type(weights) is list else []
    if (flat := joined(gradients := [each for each in gradients if each is not None])) is None:
        return None
    torch.autograd.graph.increment_version(gradients)
    return [SimpleNamespace(grad=flat)], *rest[:2], False


def install(patches: Patches, ledger: Ledger, is_open: Callable[[], bool]) -> None:
    """Both halves of ``clip_grad_norm_`` stay torch's own, and get one tensor in place of many."""

    def standing_in(shorten: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        plain_times: list[float] = []

        @functools.wraps(original)
        def half(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or kwargs or not is_open():
                return original(*args, **kwargs)
            began, shorter = clock(), shorten(*args)
            if shorter is None:
                return original(*args)
            if len(plain_times) < _PLAIN_CALLS:
                began, result = clock(), original(*args)
                plain_times.append(clock() - began)
                return result
            result = original(*shorter)
            ledger.saved_s[OPTIMIZERS] += statistics.median_low(plain_times) - (clock() - began)
            ledger.apply(CLIPPING, "clip_grad_norm_")
            return result

        return half

    patches.wrap(*updates.TOTAL_NORM, functools.partial(standing_in, _total_norm))
    patches.wrap(*updates.SCALE_GRADIENTS, functools.partial(standing_in, _scaling))
