"""Loading one batch, here or in a worker, and noting all that decides whether it may be kept."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from nbperf._compat import autograd, loading
from nbperf._compat.patching import Patches
from nbperf.speedups.data import pinning, pipelines
from nbperf.speedups.data.augmentations import is_random, transform_batch
from nbperf.speedups.data.draws import Streams, note_new_generators
from nbperf.speedups.data.pipelines import Images
from nbperf.speedups.data.sample_guard import SampleGuard
from nbperf.speedups.data.stored_images import StoredImages
from nbperf.speedups.guard.saved_array import bytes_of
from nbperf.speedups.guard.saved_values import is_plain

#: A file's path, and what a change of it would change.
Stamp = tuple[Any, object]
#: Batched transforms may round differently by this much.
_ROUNDING = 1e-5
#: A sample is timed three times, or for so long.
_TIMING_S = 0.02
#: Checking is given up where it takes this long, and this share of the loading, in so many batches in a row.
_QUICK_CHECK_S, _CHECK_SHARE, _MOST_SLOW_CHECKS = 3e-4, 0.4, 4


def stamp(path: Any) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return path, None
    return path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def is_column(value: Any) -> bool:
    """Whether it is what the default collate function makes of strings."""
    return isinstance(value, (list, tuple)) and bool(value) and type(value[0]) is str


def images_in(batch: Any) -> list[Images]:
    return [leaf for leaf in autograd.flatten(batch, is_column)[0] if isinstance(leaf, Images)]


@dataclass
class Loaded:
    """``batch`` may hold ``Images``."""

    batch: Any = None
    #: The samples before they were collated, where they were asked for.
    samples: list[Any] | None = None
    #: For each sample, the files that it has read.
    files: list[tuple[Stamp, ...]] = field(default_factory=list)
    drew: bool = False
    #: What loading did besides, if anything.
    effect: str = ""
    samples_s: float = 0.0
    collate_s: float = 0.0
    #: About what the transforms that are still to be done would have taken, one sample at a time.
    skipped_s: float = 0.0
    #: If so, no two of its tensors share their memory.
    is_collated_by_torch: bool = False
    must_be_pinned: bool = False

    @property
    def plain_s(self) -> float:
        return self.samples_s + self.collate_s + self.skipped_s

    def pin_memory(self) -> Loaded:
        """A loader's pinning thread calls this."""
        if self.must_be_pinned:
            self.batch = loading.pinned(self.batch)
        elif self.is_collated_by_torch:
            self.batch = autograd.map_tensors(pinning.on_host, self.batch)
        return self


@contextlib.contextmanager
def _noting(read: list[Stamp], loaded: Loaded) -> Iterator[None]:
    """The files that are opened, and the random generators that are made. A worker's sending thread makes one too."""
    thread = threading.get_ident()

    def note_generator() -> None:
        loaded.drew |= threading.get_ident() == thread

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode) & set("wax+") or isinstance(file, int):
                loaded.effect = "writes a file"
            else:
                read.append(stamp(file))
            return original(file, mode, *args, **kwargs)

        return opened

    with Patches() as patches:
        patches.wrap(builtins, "open", noting)
        patches.wrap(io, "open", noting)
        patches.wrap(sys.modules.get("IPython.core.interactiveshell", {}), "io_open", noting)  # A notebook's `open`.
        note_new_generators(patches, note_generator)
        yield


def _values(loaded: Loaded) -> list[object]:
    """Of the arrays and the numbers in it, so that they can be compared."""
    leaves = autograd.flatten([loaded.batch, loaded.samples])[0]
    leaves = [leaf.images[0] if isinstance(leaf, Images) else leaf for leaf in leaves]
    return [repr(leaf) if is_plain(leaf) else bytes_of(leaf) for leaf in leaves]


class Fetcher(torch.utils.data.Dataset[Loaded]):
    """Its index is a batch's indices, with whether torchvision's pipelines may be stopped early."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], guard: SampleGuard, exact: bool) -> None:
        self._dataset, self._collate, self._guard, self._exact = dataset, collate, guard, exact
        self._can_stop = collate is default_collate and "torchvision.transforms" in sys.modules
        #: What a sample takes to load, and what stopping early saves on it.
        self._sample_s = 0.0
        self._skipped_s: float | None = None
        self._stored: StoredImages | None = None
        self._has_repeated, self._slow_checks, self._longest_s = False, 0, 0.0

    def __getitem__(self, request: tuple[Sequence[int], bool]) -> Loaded:
        indices, stop_early = request
        if stop_early and self._stored and (batch := self._stored.batch(indices)):  # None of the user's code has run.
            plain_s = self._sample_s * len(indices)
            return Loaded(batch, files=[()] * len(indices), skipped_s=plain_s, is_collated_by_torch=True)
        streams, loaded = Streams(), None
        if stop_early and self._can_stop and self._skipped_s is None:
            first = self._with_effect(self.load(indices[:1], None), indices[:1])
            if first.effect:  # So no sample may be asked for twice.
                self._can_stop, rest = False, self.load(indices[1:], None)
                samples = [*(first.samples or ()), *(rest.samples or ())]
                return Loaded(self._collate(samples), effect=first.effect, samples_s=first.samples_s + rest.samples_s)
            streams.restore()
        if stop_early and self._can_stop:
            loaded = self._stopped_early(indices, streams)
        loaded = loaded or self.load(indices, self._collate)
        loaded.is_collated_by_torch = self._collate is default_collate
        return self._judged(loaded, indices, streams)

    def _judged(self, loaded: Loaded, indices: Sequence[int], streams: Streams) -> Loaded:
        loaded.drew |= streams.moved()
        self._with_effect(loaded, indices)
        if indices and not (self._has_repeated or loaded.drew or loaded.effect):
            self._has_repeated = True
            if not self._repeats(indices[0], stopping=bool(images_in(loaded.batch))):
                loaded.effect = "gives other values each time"
        return loaded

    def _repeats(self, index: int, stopping: bool) -> bool:
        """Native code may have a random generator that cannot be seen."""
        streams = Streams()
        try:
            first, second = (self._load_stopping([index]) if stopping else self.load([index], None) for _ in range(2))
            return _values(first) == _values(second)
        except Exception:
            return False
        finally:
            streams.restore()

    def _with_effect(self, loaded: Loaded, indices: Sequence[int]) -> Loaded:
        if self._slow_checks < _MOST_SLOW_CHECKS:
            began = time.perf_counter()
            if changed := self._guard.change(indices):
                loaded.effect = f"changes {changed}"
            self._longest_s = max(self._longest_s, loaded.plain_s)  # Later loads are only of what the cache lacks.
            is_slow = time.perf_counter() - began > max(_QUICK_CHECK_S, _CHECK_SHARE * self._longest_s)
            self._slow_checks = (self._slow_checks + 1) * is_slow
        if self._slow_checks == _MOST_SLOW_CHECKS:
            loaded.effect = "takes hardly longer than checking it for changes"
        return loaded

    def shares(self, loaded: Loaded) -> bool:
        """Whether a batch has a part of the data set in it, which a worker would send a copy of."""
        return not loaded.is_collated_by_torch and self._guard.is_shared_with(loaded.batch)

    def samples(self, indices: Sequence[int]) -> Loaded:
        streams, loaded = Streams(), self.load(indices, None)
        return self._judged(loaded, indices, streams)

    def load(self, indices: Sequence[int], collate: Callable[..., Any] | None) -> Loaded:
        loaded, samples, read = Loaded(), [], list[Stamp]()
        with _noting(read, loaded):
            began = time.perf_counter()
            for index in indices:
                samples.append(self._dataset[index])
                loaded.files.append(tuple(read))
                read.clear()
            collating = time.perf_counter()
            loaded.batch, loaded.samples = (collate(samples), None) if collate else (None, samples)
        loaded.samples_s, loaded.collate_s = collating - began, time.perf_counter() - collating
        return loaded

    def _load_stopping(self, indices: Sequence[int]) -> Loaded:
        stopper = pipelines.Stopper(self._exact, len(indices))
        with stopper.active():
            loaded = self.load(indices, stopper.collate)
        stopper.check()
        return loaded

    def _stopped_early(self, indices: Sequence[int], streams: Streams) -> Loaded | None:
        """After a failure the data set is put back as it was, and can be asked again."""
        if self._slow_checks == _MOST_SLOW_CHECKS or not self._guard.holds():
            return None
        try:
            loaded = self._load_stopping(indices)
            if not images_in(loaded.batch):
                self._can_stop = False
                return loaded
            if self._skipped_s is None:
                self._sample_s, self._skipped_s = self._compare_one(indices[0])
                self._stored = StoredImages.like(self._dataset, indices, loaded.batch)
            loaded.skipped_s = self._skipped_s * len(indices)
            return loaded
        except Exception:  # The data set uses the transforms' result, or has an error of its own to raise.
            self._can_stop = False
            streams.restore()
            self._guard.restore()
            return None

    def _compare_one(self, index: int) -> tuple[float, float]:
        """Raise unless a sample comes out as it does without stopping. Returns its time, and what stopping saves."""
        streams, whole, early = Streams(), list[Loaded](), list[Loaded]()
        try:
            while len(whole) < 3 and sum(each.samples_s for each in whole) < _TIMING_S:
                streams.restore()
                whole.append(self.load([index], default_collate))
                streams.restore()
                early.append(self._load_stopping([index]))
        finally:
            streams.restore()
        (expected, structure), (leaves, found) = (autograd.flatten(each[0].batch) for each in (whole, early))
        if structure != found:
            raise ValueError
        for wanted, leaf in zip(expected, leaves, strict=True):
            if isinstance(leaf, Images):
                done = transform_batch(leaf.rest, leaf.images, np.random.default_rng(0))
                slack = torch.inf if is_random(leaf.rest) else _ROUNDING
                if (done.shape, done.dtype) != (wanted.shape, wanted.dtype) or not (done - wanted).abs().max() <= slack:
                    raise ValueError
            elif isinstance(leaf, torch.Tensor):
                torch.testing.assert_close(leaf, wanted, rtol=0, atol=0, equal_nan=True)
        whole_s, early_s = (min(each.samples_s for each in loads) for loads in (whole, early))
        return whole_s, max(0.0, whole_s - early_s)
