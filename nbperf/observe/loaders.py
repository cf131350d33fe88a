"""What a DataLoader is like: whether it can be given workers, and how its epochs end."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Subset


def _datasets(loader: DataLoader[Any]) -> list[Any]:
    """Its own, and the one inside each ``Subset``."""
    found: list[Any] = [loader.dataset]
    while isinstance(found[-1], Subset):
        found.append(found[-1].dataset)
    return found


def innermost_dataset(loader: DataLoader[Any]) -> object:
    return _datasets(loader)[-1]


def has_int_indices(loader: DataLoader[Any]) -> bool:
    """torch takes a short list of tensors for one index on each axis, which only a last batch might show."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    firsts = (next(iter(getattr(each, "indices", ())), 0) for each in (sampler, *_datasets(loader)))
    return type(sampler).__module__.startswith("torch.") and not any(map(torch.is_tensor, firsts))


def short_batch(batches: object) -> int:
    """The size of a batch sampler's last batch, if that is short. Otherwise 0."""
    if not isinstance(batches, BatchSampler) or type(batches).__iter__ is not BatchSampler.__iter__:
        return 0
    try:
        return 0 if batches.drop_last else len(batches.sampler) % batches.batch_size  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):  # A sampler need not know its length.
        return 0


def start_method(loader: DataLoader[Any]) -> str:
    context = loader.multiprocessing_context
    # Asking for the start method without allow_none would fix it for the whole process.
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


def unimportable(loader: DataLoader[Any]) -> str:
    """A class or function from the notebook, which workers that are not forked cannot import."""
    if start_method(loader) == "fork" or hasattr(sys.modules["__main__"], "__file__"):
        return ""
    parts = (type(innermost_dataset(loader)), loader.collate_fn)
    local = [part for part in parts if getattr(part, "__module__", "") == "__main__"]
    return str(getattr(local[0], "__name__", type(local[0]).__name__)) if local else ""
