"""The loader's door: which passes fast serves, and for how long it holds on to their data sets."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter as clock
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from nbperf._compat import loading
from nbperf._compat.dynamo import untraced
from nbperf._compat.patching import Patches
from nbperf.observe import loaders
from nbperf.speedups.data.subsets import innermost
from nbperf.tools.fast import idle_workers
from nbperf.tools.fast.batch_source import CACHE, BatchSource
from nbperf.tools.fast.ledger import LOADERS, Ledger
from nbperf.tools.fast.loader_pass import LoaderPass, may_evaluate

_MOST_SOURCES = 8
#: So many of the latest data sets stay without a loader, since one may be built for each pass.
_MOST_WITHOUT_LOADER = 2


def _has_length(dataset: Any) -> bool:
    try:
        return len(dataset) > 0
    except Exception:  # With a sampler, the loader itself never asks.
        return False


def _is_meant_to_repeat(loader: DataLoader[Any]) -> bool:
    """Whether a pass's draws are to be those of another: an evaluation just after a seed, or seeded workers."""
    if loader.generator is not None and loader.num_workers:
        return True
    if loader.persistent_workers or not may_evaluate(loader):
        return False
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _fits(loader: DataLoader[Any], exact: bool) -> bool:
    dataset = loader.dataset
    if loader.batch_sampler is None or isinstance(dataset, data.IterableDataset) or not _has_length(dataset):
        return False
    if loading.makes_its_own_iterator(loader) or hasattr(innermost(dataset), "__getitems__"):
        return False
    if not loader.num_workers:
        return True
    usual = loader.worker_init_fn is None and getattr(loader, "in_order", True) and not loader.timeout
    return usual and not (exact and loader.persistent_workers) and loaders.start_method(loader) == "fork"


class LoaderDoor:
    def __init__(self, ledger: Ledger, exact: bool, is_open: Callable[[], bool]) -> None:
        self._ledger, self._exact, self._is_open = ledger, exact, is_open
        #: By data set and collate function, since a loader may be built anew for each pass. The latest is last.
        self._sources: dict[Hashable, BatchSource] = {}
        #: The data sets that were let go, while they live. One that comes back stays.
        self._dropped: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._passes: weakref.WeakSet[LoaderPass] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        def standing_in(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            @untraced
            def iterate(loader: DataLoader[Any]) -> Any:
                source = self._source(loader) if self._is_open() else None
                if source is None:
                    idle_workers.stop_standing_in(loader)
                    return original(loader)
                self._passes.add(batches := LoaderPass(loader, source, self._ledger, next(self._numbers)))
                return batches

            return iterate

        if loading.iterates_as_written():
            patches.wrap(DataLoader, "__iter__", standing_in)

    def after_update(self) -> None:
        for each in self._passes if self._sources else ():
            each.get_ready()

    def _source(self, loader: DataLoader[Any]) -> BatchSource | None:
        """The one that is to serve this pass, if any is."""
        exact = self._exact or _is_meant_to_repeat(loader)
        if not _fits(loader, exact):
            return None
        key = id(loader.dataset), id(loader.collate_fn), exact
        if (known := self._sources.pop(key, None)) is None:
            for old in list(self._sources)[:-_MOST_WITHOUT_LOADER]:
                self._drop_if_unused(old)
        source = self._sources[key] = known or BatchSource(loader.dataset, loader.collate_fn, self._ledger, exact)
        # A loader that makes several passes is not built anew for each, so its data set is likely to go with it.
        passes = source.passes[loader] = source.passes.get(loader, 0) + 1
        if passes == 2:
            source.on_loader_gone = weakref.ref(loader, lambda _: self._drop_if_unused(key))
        # The user's workers see the tensors as they were when the pass began.
        source.slices &= not (exact and loader.num_workers)
        if len(self._sources) > _MOST_SOURCES:
            self._close(self._sources.pop(next(iter(self._sources))))
        if source.is_taken or source.is_outdated_and_in_use:
            return None
        began = clock()
        source.check(None)
        self._ledger.saved_s[LOADERS] -= clock() - began
        if not idle_workers.can_stand_in(loader, source.guard):
            self._ledger.decline(CACHE, source.name, "its persistent workers have their own copy of the data set")
            return None
        needs_guard = idle_workers.keeps_its_dataset(loader) or (loader.num_workers and not source.slices)
        if source.off:
            source.release()
        elif needs_guard and source.guard is None and source.may_retry:
            source.build_guard(loader.num_workers)
        return None if source.off or (needs_guard and source.guard is None) else source

    def _drop_if_unused(self, key: Hashable) -> None:
        """A fold's data set must not outlive its loaders."""
        source = self._sources.get(key)
        if source is not None and not list(source.passes) and key not in self._dropped and self._is_open():
            with contextlib.suppress(TypeError):  # A list has no weak reference.
                self._dropped[key] = source.dataset
            self._close(self._sources.pop(key))

    def _close(self, source: BatchSource) -> None:
        source.off = True
        for loader in list(source.passes):
            idle_workers.drop_large_guard(loader)
        if source.is_taken:
            source.owner().take_over_workers()
        source.release()

    @property
    def holds_memory(self) -> bool:
        return any(source.cache is not None for source in list(self._sources.values()))

    @property
    def holds_gpu_memory(self) -> bool:
        return any(source.keeps_on_gpu for source in list(self._sources.values()))

    def yield_memory(self, *, only_on_gpu: bool) -> None:
        for source in list(self._sources.values()):
            if source.keeps_on_gpu if only_on_gpu else source.cache is not None:
                source.stop_keeping("memory ran short")

    def release(self) -> None:
        while self._sources:
            self._close(self._sources.popitem()[1])
