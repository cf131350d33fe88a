"""How often one kind of call comes, and so what may be spent on it."""

from __future__ import annotations

import collections
import contextlib
import statistics
from collections.abc import Hashable, Iterator
from time import perf_counter as clock

import torch

from nbperf.tools.fast.ledger import Ledger

#: A short last batch explains so many shapes.
_USUAL_SHAPES = 2


class CallRate:
    """``earlier_calls`` is how many the same cell made the last time that it ran to its end."""

    def __init__(self, ledger: Ledger, earlier_calls: int) -> None:
        self._ledger, self._earlier_calls = ledger, earlier_calls
        self.calls = self._planned = self._trainer_steps = 0
        self._periods: collections.deque[float] = collections.deque(maxlen=5)
        self._last_call = self.spent_s = 0.0
        self._shapes: set[Hashable] = set()
        self._last_shapes: collections.deque[Hashable] = collections.deque(maxlen=2)

    def count(self, shape: Hashable) -> None:
        self.calls += 1
        now = clock() - self._ledger.spent_s
        if self._last_call:
            self._periods.append(now - self._last_call)
        self._last_call = now
        self._last_shapes.append(shape)
        if not self.shapes_vary:
            self._shapes.add(shape)

    def plan(self) -> None:
        """Look at the loops around the running call."""
        if not self._planned:
            self._planned, self._trainer_steps = self._ledger.planned()

    @property
    def shapes_vary(self) -> bool:
        return len(self._shapes) > _USUAL_SHAPES

    @property
    def repeats_shape(self) -> bool:
        """Whether the last call had the shape of the one before, as a short last batch has not."""
        return self._last_shapes[0] == self._last_shapes[-1]

    @property
    def calls_left(self) -> float:
        """Without a plan, or past its end, as many as there have been."""
        share = 1.0 if torch.is_grad_enabled() else min(1.0, self.calls / max(1, self._ledger.backwards))
        by_plan = max(self._planned, share * self._trainer_steps)
        known = max(by_plan, self._earlier_calls)
        return known - self.calls if known > self.calls else self.calls

    @property
    def period_s(self) -> float:
        return statistics.median_low(self._periods) if self._periods else 0.0

    def affords(self, cost_s: float, *, unsure: bool = False) -> bool:
        return self._ledger.affords(cost_s, (self.calls + self.calls_left) * self.period_s, unsure=unsure)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        before = self._ledger.spent_s
        with self._ledger.spending():
            yield
        self.spent_s += self._ledger.spent_s - before
