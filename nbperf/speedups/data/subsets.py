"""Looking through torch's own ``Subset``, which only passes an index on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import Subset


def innermost(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def innermost_indices(dataset: Any, indices: Sequence[int]) -> Sequence[int]:
    """What that data set is asked for."""
    while type(dataset) is Subset:
        indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
    return indices
