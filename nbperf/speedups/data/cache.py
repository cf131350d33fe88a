"""Samples that have been loaded once: as columns from which a batch is one gather, or else one by one."""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd
from nbperf.speedups.data import pinning
from nbperf.speedups.data.fetch import Loaded, Stamp, is_column, stamp
from nbperf.speedups.data.pipelines import Images
from nbperf.speedups.data.sample_guard import SampleGuard
from nbperf.speedups.guard.saved_values import is_plain

#: So many passes at a time can each have a batch ready.
_MOST_READY = 3


class Unfit(Exception):
    """Why these samples cannot be kept."""


class Cache:
    def __init__(self, count: int, most_bytes: int) -> None:
        self.has = np.zeros(count, dtype=bool)
        self.bytes, self._most_bytes = 0, most_bytes
        self._files: dict[int, tuple[Stamp, ...]] = {}
        #: The batches that have been finished ahead of their time, each after its indices.
        self.ready: collections.deque[tuple[Sequence[int], Any]] = collections.deque(maxlen=_MOST_READY)

    def take_ready(self, indices: Sequence[int]) -> Any:
        """That batch, or ``None``."""
        for place, (own, batch) in enumerate(self.ready):
            if own == indices:
                del self.ready[place]
                return batch
        return None

    def missing(self, indices: Sequence[int]) -> list[int]:
        """Those that have not been kept, or whose files have changed since."""
        for index in indices if self._files else ():
            if any(stamp(each[0]) != each for each in self._files.get(index, ())):
                self.has[index] = False
        return [] if self.has[indices].all() else [each for each in dict.fromkeys(indices) if not self.has[each]]

    def put(self, indices: Sequence[int], loaded: Loaded) -> None:
        self.ready.clear()
        self._store(indices, loaded)
        self.has[indices] = True
        self._files.update((index, files) for index, files in zip(indices, loaded.files, strict=True) if files)

    def _take_room(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self._most_bytes:
            raise Unfit("its samples would take too much of the free memory")

    def _store(self, indices: Sequence[int], loaded: Loaded) -> None:
        raise NotImplementedError

    def get(self, indices: Sequence[int]) -> Any:
        """A copy, which the user's code may change."""
        raise NotImplementedError


class SampleCache(Cache):
    """``get`` gives a list of samples, for the user's own collate function."""

    #: About what a Python object takes.
    _ITEM_BYTES = 64

    def __init__(self, count: int, most_bytes: int, guard: SampleGuard) -> None:
        super().__init__(count, most_bytes)
        self._samples: list[Any] = [None] * count
        self._guard = guard

    def _copied(self, value: Any) -> Any:
        """What belongs to the data set stays shared with it, so a change through the batch reaches it as ever."""
        if is_plain(value) or self._guard.owns(value):
            return value
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                raise Unfit("its samples need gradients")
            return value.detach() if self._guard.owns_memory(value) else value.clone()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.view() if self._guard.owns_memory(value) else value.copy()
        if type(value) in (list, tuple):
            return type(value)(map(self._copied, value))
        if type(value) is dict:
            return {key: self._copied(each) for key, each in value.items()}
        return copy.deepcopy(value)

    def _store(self, indices: Sequence[int], loaded: Loaded) -> None:
        assert loaded.samples is not None
        leaves = autograd.flatten(loaded.samples[0])[0]
        if not all(is_plain(each) or isinstance(each, (torch.Tensor, np.ndarray)) for each in leaves):
            raise Unfit("its samples hold objects other than tensors, arrays and numbers")
        self._take_room(len(indices) * sum(self._ITEM_BYTES + getattr(each, "nbytes", 0) for each in leaves))
        for index, sample in zip(indices, loaded.samples, strict=True):
            self._samples[index] = self._copied(sample)

    def get(self, indices: Sequence[int]) -> Any:
        return [self._copied(self._samples[index]) for index in indices]


def _settings(transform: Any) -> object:
    """A worker sends a copy of it, so its identity says nothing."""
    return type(transform), repr([item for item in vars(transform).items() if not item[0].startswith("_")])


def _kind(leaf: Any, count: int) -> object:
    """What has to be the same in all batches."""
    if isinstance(leaf, Images):
        return list(map(_settings, leaf.rest)), leaf.images[0].dtype
    if type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.shape[:1] == (count,):
        return None if leaf.requires_grad else (leaf.shape[1:], leaf.dtype, leaf.device)
    return type(leaf) if is_column(leaf) and len(leaf) == count else None


def has_columns(batch: Any, count: int) -> bool:
    return all(_kind(leaf, count) for leaf in autograd.flatten(batch, is_column)[0])


class ColumnCache(Cache):
    """For the default collate function. ``get`` gives a batch, which may hold ``Images``.

    Images are kept on ``home`` if they take less than ``room`` there.
    """

    def __init__(self, count: int, most_bytes: int, home: torch.device, room: int) -> None:
        super().__init__(count, most_bytes)
        self._home, self._room = home, room
        self._first: list[Any] = []
        self._kinds: object = None
        self._structure: Any = None
        self._columns: list[Any] = []

    def _new_column(self, leaf: Any) -> Any:
        values, count = leaf.images if isinstance(leaf, Images) else leaf, len(self.has)
        if not isinstance(values, torch.Tensor):
            return [None] * count
        self._take_room(size := count * values[0].nbytes)
        moves = isinstance(leaf, Images) and self.bytes < self._room and size
        with torch.inference_mode(False):
            return values.new_empty(count, *values.shape[1:], device=self._home if moves else values.device)

    def _store(self, indices: Sequence[int], loaded: Loaded) -> None:
        leaves, structure = autograd.flatten(loaded.batch, is_column)
        kinds = [_kind(leaf, len(indices)) for leaf in leaves]
        if self._kinds is None:
            self._columns = list(map(self._new_column, leaves))
            self._first = [leaf.rest if isinstance(leaf, Images) else type(leaf) for leaf in leaves]
            self._kinds, self._structure = kinds, structure
        if not all(kinds) or (kinds, structure) != (self._kinds, self._structure):
            raise Unfit("its batches differ in their shapes, types or transforms")
        rows = torch.tensor(indices, device="cpu")
        for position, leaf in enumerate(leaves):
            values, column = leaf.images if isinstance(leaf, Images) else leaf, self._columns[position]
            if isinstance(column, torch.Tensor):
                if isinstance(values, torch.Tensor) and values.shape[1:] == column.shape[1:]:
                    pinning.scatter(column, rows, values)
                    continue
                column = self._columns[position] = list(column)  # Its images differ in size after all.
            if isinstance(leaf, Images):
                self._take_room(sum(each.nbytes for each in values))
                values = [each.to(self._home if self.bytes < self._room else "cpu", copy=True) for each in values]
            for index, value in zip(indices, values, strict=True):
                column[index] = value

    def get(self, indices: Sequence[int]) -> Any:
        rows, leaves = torch.from_numpy(np.array(indices)), []
        for column, first in zip(self._columns, self._first, strict=True):
            if isinstance(column, torch.Tensor):
                values: Any = pinning.gather(column, rows)
            else:
                values = [column[index] for index in indices]
            leaves.append(
                values if first is torch.Tensor else first(values) if callable(first) else Images(values, first)
            )
        return autograd.unflatten(leaves, self._structure)
