"""The indices that a loader's sampler gives, and when it is harmless to know them early."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

#: Their order is settled by the first batch, so they can be asked ahead.
_SETTLED = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def is_settled(batches: Any) -> bool:
    return type(batches) is data.BatchSampler and type(batches.sampler) in _SETTLED


def start(batches: Any) -> Iterator[Sequence[int]]:
    """A sampler may be its own iterator, and start anew at each ``iter``, as Lightning's does in ``predict``."""
    return itertools.chain(map(list, map(next, itertools.repeat(iter(batches)))))


class Lookahead:
    """Stands in for a batch sampler, for one pass. The loop may still change the size of a batch that has been seen."""

    def __init__(self, batches: data.BatchSampler) -> None:
        self._batches, self._left = batches, len(batches.sampler)  # type: ignore[arg-type]
        self.sampler: Any = itertools.tee(itertools.chain.from_iterable([batches.sampler]), 1)[0]

    @staticmethod
    def suits(batches: Any) -> bool:
        """Not where an index comes from the user's generator or list only when it is asked for."""
        sampler = batches.sampler if is_settled(batches) else None
        return type(sampler) in set(_SETTLED) - {data.SubsetRandomSampler} and not getattr(sampler, "generator", None)

    @property
    def batch_size(self) -> int:
        return self._batches.batch_size

    @property
    def drop_last(self) -> bool:
        return self._batches.drop_last

    def __iter__(self) -> Iterator[list[int]]:
        for indices in data.BatchSampler.__iter__(self):  # type: ignore[arg-type]
            self._left -= len(indices)
            yield indices

    def next_indices(self) -> list[int]:
        """Only of a full batch. At its end, a sampler looks at the data set's length again."""
        return list(itertools.islice(self.sampler.__copy__(), self.batch_size * (self.batch_size <= self._left)))
