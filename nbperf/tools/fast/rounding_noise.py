"""Noticing that a loop trains on a model's rounding, and no longer on its task.

A loss amplifies the rounding if it takes differences on a grid, and is left with nothing else once a regression is
very close. The gradient that comes back to the outputs then points along their rounding error, which it otherwise has
nothing to do with.
"""

from __future__ import annotations

from typing import Any

import torch

from nbperf._compat import autograd, modes
from nbperf.measure import distance
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.graphs.module_audit import Audited
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.tools.fast.run_state import RunState

#: A measurement costs a forward pass as written. One follows after so many calls, or so many if the last was close.
#: Both are prime, so that each of a step's calls has its turn.
_EVERY, _SOON = 127, 7
#: The gradient points along the error from this cosine on, if chance would give so many times less.
_COSINE, _BEYOND_CHANCE = 0.3, 4.0
#: Rounding may make up this share of the loss. A tenth of that is close.
_MOST_SHARE = 0.025


def _note(shares: list[float], error: torch.Tensor, roots: list[Any], gradient: torch.Tensor | None) -> None:
    if gradient is None or modes.is_batched(gradient) or (given := distance.sample(gradient)).shape != error.shape:
        return
    along = float((terms := given * error).sum())
    if along > max(_COSINE * given.norm() * error.norm(), _BEYOND_CHANCE * terms.norm()):
        loss = sum(abs(each.item()) for each in roots if torch.is_tensor(each) and each.numel() == 1)
        shares.append(along / 2 * gradient.numel() / len(error) / loss if loss else 1.0)


class RoundingNoise:
    """For one kind of call."""

    def __init__(self, shared: RunState) -> None:
        self._shared, self._since = shared, _EVERY
        self._as_written: list[torch.Tensor] = []
        #: Of the loss, for each output whose gradient has pointed along its error.
        self._shares: list[float] = []

    @property
    def is_too_much(self) -> bool:
        return any(each > _MOST_SHARE for each in self._shares)

    def look_again(self) -> None:
        self._since = _EVERY

    def before(self, call: Call, audited: Audited) -> None:
        """Before a call that is to be rounded. It leaves no trace, and raises ``Strayed`` as a trial does."""
        self._since += 1
        wait = _SOON if any(each > _MOST_SHARE / 10 for each in self._shares) else _EVERY
        # Dropout draws other masks in 16 bits, and is a far larger noise itself.
        if self._since >= wait and audited.live_outputs and not audited.draws and CallTrace.is_possible():
            self._since, self._shares = 0, []
            with self._shared.ledger.spending(), audited.trial():
                self._as_written = [distance.sample(each) for each in Result(call.run()).tensors if each.requires_grad]

    def after(self, value: Any) -> None:
        """After any call."""
        if not self._as_written:
            return
        expected, self._as_written = self._as_written, []
        with self._shared.ledger.spending():
            outputs = [each for each in Result(value).tensors if each.requires_grad]
            for output, as_written in zip(outputs, expected, strict=False):
                if (found := distance.sample(output)).shape == as_written.shape:
                    error = (found - as_written).nan_to_num(0, 0, 0)
                    autograd.on_gradient(output, _note, self._shares, error, self._shared.backward_roots)
