"""How often each shape of a call has come, and so how often it is likely to come again."""

from __future__ import annotations

import collections
from collections.abc import Hashable

import torch

_MOST_SHAPES = 4096
#: Fewer shapes say nothing about a new one, which may be a short last batch.
_FEWEST_SHAPES = 8


class ShapeCounts:
    def __init__(self) -> None:
        self._total = 0
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._without_graph: collections.Counter[Hashable] = collections.Counter()
        #: How many shapes have come at least once, twice and three times.
        self._shapes = [0, 0, 0]

    def count(self, shape: Hashable, has_graph: bool) -> None:
        self._total += 1
        if (before := self._calls[shape]) or len(self._calls) < _MOST_SHAPES:
            self._calls[shape] = before + 1
            if before < len(self._shapes):
                self._shapes[before] += 1
            if not has_graph:
                self._without_graph[shape] += 1

    def share_to_come(self, shape: Hashable) -> float:
        """The share of later calls that a new graph for this shape would serve.

        A new shape is judged by how others have come back (Good-Turing). Under cudnn.benchmark it has to run first.
        """
        once, twice = self._shapes[0] - self._shapes[1], self._shapes[1] - self._shapes[2]
        if self._calls[shape] == 1 and len(self._calls) >= _FEWEST_SHAPES and not torch.backends.cudnn.benchmark:
            return min(1.0, 2 * twice / once) / self._total
        return max(0, self._without_graph[shape] - 1) / self._total
