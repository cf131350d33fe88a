"""Noticing that a model's calls have moved away from the one on which 16 bits were checked."""

from __future__ import annotations

from typing import Any

import torch

from nbperf._compat import autograd
from nbperf.measure import distance
from nbperf.speedups.calls import Call

#: Positions in a sequence that is this many times as long need two more bits.
_LONGER = 4
#: Looking at the outputs waits for the GPU, and so is done once in so many calls.
_EVERY = 64
#: With their mean this many times their spread, bfloat16 rounds outputs by a tenth of that spread.
_OFFSET = 60.0
#: Up to so many columns may each be a target in units of its own. A mean below the next is as likely a logit's.
_MOST_COLUMNS, _LARGE = 64, 8.0
_FEWEST_ROWS, _MOST_ROWS = 4, 256


def offset_columns(output: torch.Tensor) -> list[int]:
    """Those whose mean is large, and far larger than their spread."""
    if output.dim() < 2 or not 1 < output.shape[-1] <= _MOST_COLUMNS or output.shape[:-1].numel() < _FEWEST_ROWS:
        return []
    rows = output.detach().flatten(0, -2)[:_MOST_ROWS].cpu().float()
    return [*(rows.mean(0).abs() > (_OFFSET * rows.std(0)).clamp(min=_LARGE)).nonzero().flatten().tolist()]


def _length(call: Call) -> int:
    return max((size for each in call.tensors for size in each.shape[1:]), default=0)


class Drift:
    def __init__(self) -> None:
        self._length = self._calls = 0
        self._every = _EVERY

    def checked(self, call: Call) -> None:
        self._length = max(self._length, _length(call))

    def is_longer(self, call: Call) -> bool:
        return _length(call) > _LONGER * self._length

    def has_offset(self, value: Any) -> bool:
        """As predictions of 1000 ± 1 have, once a regression has found its targets' mean."""
        self._calls += 1
        if self._calls % self._every:
            return False
        outputs = [each for each in autograd.tensors_in(value) if each.is_floating_point()]
        found = any(each.mean().abs() > _OFFSET * each.std() for each in map(distance.sample, outputs) if len(each) > 1)
        found = found or any(map(offset_columns, outputs))
        self._every *= 1 + found  # An output may be constant by design.
        return found
