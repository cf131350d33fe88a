"""Forked workers that load batches ahead, and stay alive between passes."""

from __future__ import annotations

import collections
import contextlib
import pickle
import signal
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbperf._compat import cuda, loading
from nbperf._compat.interrupts import deferred
from nbperf.speedups.data.fetch import Fetcher, Loaded
from nbperf.speedups.data.pinning import leave_shared_memory

Request = tuple[Sequence[int], bool]


class _Requests:
    """The private loader's sampler. Each pass hands it another source."""

    def __init__(self) -> None:
        self.source: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.source


class _Sending:
    """A worker's last look at a batch. One that cannot be pickled would be lost on the way, and waited for."""

    def __init__(self, fetcher: Fetcher, pins: bool, is_added: bool) -> None:
        self._fetcher, self._pins, self._is_added, self._is_checked = fetcher, pins, is_added, not is_added

    def __call__(self, loaded: Any) -> Any:
        if self._is_added and self._fetcher.shares(loaded):
            return Loaded(effect="gives a part of the data set, which the loop may change")
        if not self._is_checked:
            self._is_checked = bool(pickle.dumps(loaded))
        loaded.must_be_pinned = self._pins
        return loaded


def _outlast_interrupts(worker: int) -> None:
    """Jupyter interrupts a kernel's children too, and the cell may catch that and go on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class Pool:
    """With the generator that the user's loader would have drawn from, the workers get the seeds of its own.

    Workers that the user has not asked for have a ``timeout``, since a library's threads may not survive a fork.
    """

    def __init__(self, fetcher: Fetcher, count: int, generator: torch.Generator, pins: bool, **options: Any) -> None:
        self.count, self._is_added = count, "timeout" in options
        #: The batches that have been ordered, and not yet received.
        self.ordered: collections.deque[Sequence[int]] = collections.deque()
        self._requests, self._hangs = _Requests(), False
        self._batches: Iterator[Loaded] = iter(())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._loader = DataLoader(
                fetcher,
                batch_size=None,
                sampler=self._requests,
                num_workers=count,
                collate_fn=_Sending(fetcher, pins, self._is_added),
                worker_init_fn=_outlast_interrupts,
                pin_memory=pins or bool(cuda.devices_in_use()),
                generator=generator,
                persistent_workers=True,
                multiprocessing_context="fork",
                **options,
            )

    def start(self, batches: Iterator[Sequence[int]], stop_early: bool) -> None:
        def requests(ordered: collections.deque[Sequence[int]]) -> Iterator[Request]:
            for indices in batches:
                ordered.append(indices)
                yield indices, stop_early

        self.ordered = collections.deque()
        self._requests.source = requests(self.ordered)
        # Workers of an iterator that is only half built could not be stopped.
        with (
            warnings.catch_warnings(),
            contextlib.nullcontext() if loading.has_live_workers(self._loader) else deferred(),
        ):
            warnings.simplefilter("ignore")
            self._batches = iter(self._loader)

    def receive(self) -> Loaded:
        """The first of ``ordered``."""
        indices = self.ordered.popleft()
        try:
            loaded = next(self._batches)
        except KeyboardInterrupt:
            self.ordered.appendleft(indices)
            raise
        except RuntimeError as error:
            self._hangs = "timed out" in str(error)
            raise
        if self._is_added:
            leave_shared_memory(loaded.batch)
        return loaded

    def close(self) -> None:
        self._batches = self._requests.source = iter(())
        loading.stop_workers(self._loader, at_once=self._hangs)
