"""One data set under fast: deciding whether to slice it, keep its samples, give it workers, or leave it alone."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from nbperf._compat import autograd, cuda
from nbperf.errors import describe
from nbperf.hardware import machine
from nbperf.speedups.data import pinning
from nbperf.speedups.data.cache import Cache, ColumnCache, SampleCache, Unfit, has_columns
from nbperf.speedups.data.fetch import Fetcher, Loaded
from nbperf.speedups.data.finishing import Finisher
from nbperf.speedups.data.pool import Pool
from nbperf.speedups.data.sample_guard import SampleGuard
from nbperf.speedups.data.subsets import innermost, innermost_indices
from nbperf.tools.fast.ledger import LIKELY, UNSURE, Ledger

CACHE, WORKERS, SLICES, BATCHED = "sample cache", "loader workers", "sliced batches", "batched transforms"
#: So many batches are loaded as written and timed before anything else is done, or one that takes this long.
_TIMED_BATCHES, _TIMED_S = 2, 0.1
#: About what building a guard takes: at least, and for each item and each byte that it follows.
_GUARD_S, _ITEM_S, _BYTE_S = 0.006, 1e-5, 1e-9
#: The first checks load about so many more samples.
_CHECKED_SAMPLES = 3
_WORKER_S = 0.1
#: What is left to load has to take this many times as long as the set-up.
_PAYBACK = 4
#: About what receiving a batch from a worker takes. Only a batch that takes several times as long gets workers.
RECEIVING_S = 5e-4
_SLOW_BATCH_S = 4 * RECEIVING_S
_MOST_WORKERS = 8
#: On a GPU, workers are to keep up with steps that have become this much faster.
_HOPED_GAIN = 3
#: Kept samples may take these shares of the free memory, on the host and on a GPU.
_HOST_SHARE, _GPU_SHARE = 0.25, 0.1
#: A copy of so much costs nothing to speak of.
_FEW_BYTES = 2**26
#: A speed-up is judged after this many batches.
_JUDGED_BATCHES = 12
#: A data set that changes more often than this, with nothing kept ever used, is left alone.
_MOST_CHANGES = 2
#: With this share of the samples kept, loading the rest here is quicker than a pass through workers.
_ALMOST_ALL = 0.9


class BatchSource:
    def __init__(self, dataset: Any, collate: Callable[..., Any], ledger: Ledger, exact: bool) -> None:
        self.dataset, self.collate, self._ledger, self.exact = dataset, collate, ledger, exact
        self.name = f"{type(innermost(dataset)).__name__}[{len(dataset)}]"
        #: Whether nothing more is to be tried.
        self.off = False
        self.slices = type(innermost(dataset)) is TensorDataset and collate is default_collate
        self.guard: SampleGuard | None = None
        self.fetcher: Fetcher | None = None
        self.cache: Cache | None = None
        self.pool: Pool | None = None
        #: Gives the pass that last had the workers, while it lives.
        self.owner: Callable[[], Any] = lambda: None
        #: The passes that do without the workers that their loader has.
        self.stand_ins: weakref.WeakSet[Any] = weakref.WeakSet()
        #: How many passes each of its loaders has begun, and a weak reference whose callback tells of one's end.
        self.passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.on_loader_gone: object = None
        self.batches = self.planned = self.batch_size = 0
        #: What starting the user's own workers has taken.
        self.startup_s = 0.0
        #: The time that the loop has taken between the last batches.
        self.gaps: collections.deque[float] = collections.deque(maxlen=_JUDGED_BATCHES)
        self._finisher = Finisher()
        self._sample_times: collections.deque[float] = collections.deque(maxlen=31)
        self.sample_s = self._collating = self._retry_s = 0.0
        self._may_keep = self._may_fork = True
        self._changes = self._hits = self._whole_batches = 0
        self._served: list[float] = []

    # Deciding.

    def note(self, loaded: Loaded, count: int) -> None:
        if loaded.skipped_s and self._whole_batches >= _TIMED_BATCHES:  # Its time is only an estimate.
            return
        self._whole_batches += not loaded.skipped_s
        self._sample_times.append(loaded.plain_s / max(1, count))
        self.sample_s = statistics.median_low(self._sample_times)
        self._collating = loaded.collate_s / loaded.plain_s

    @property
    def batch_s(self) -> float:
        return self.sample_s * self.batch_size

    @property
    def _left_s(self) -> float:
        """The loading that is still to come. Without a plan, as much as there has been."""
        return self.batch_s * max(self.planned - self.batches, self.batches)

    @property
    def _horizon_s(self) -> float:
        return self.planned * (self.batch_s + min(self.gaps, default=0.0))

    @property
    def is_taken(self) -> bool:
        """Whether a pass is still using the workers."""
        owner = self.owner()
        return owner is not None and owner.has_workers and owner.has_more

    @property
    def is_outdated_and_in_use(self) -> bool:
        """Whether a pass still needs the data set as it was, which is how the user's workers would have it."""
        return any(each.has_more for each in self.stand_ins) and self.guard is not None and bool(self.guard.change())

    @property
    def may_retry(self) -> bool:
        return self._ledger.elapsed_s >= self._retry_s

    def worth_a_guard(self) -> bool:
        is_timed = self.batches >= _TIMED_BATCHES or self.batch_s > _TIMED_S
        if self.off or self.slices or self.guard or not is_timed or not self.may_retry:
            return False
        if self.collate is not default_collate and self._collating > 1 - self._collating:
            return self._worth_workers()
        first_pass_s = self.sample_s * max(0, len(self.dataset) - self.batches * self.batch_size)
        cost_s = _GUARD_S + _CHECKED_SAMPLES * self.sample_s
        pays = self._left_s - first_pass_s > _PAYBACK * cost_s or UNSURE * self._left_s > cost_s
        return pays and self._ledger.affords(cost_s, self._horizon_s)

    def build_guard(self, workers: int) -> None:
        """With ``workers`` of the user's, their start is worth as much as a guard may take."""
        allowed_s = _GUARD_S + max(self._left_s / _PAYBACK, workers * _WORKER_S, UNSURE * self._ledger.elapsed_s)
        most_bytes = int(allowed_s / _BYTE_S) + _FEW_BYTES
        if most_bytes > 2 * _FEW_BYTES:
            most_bytes = min(most_bytes, int(_HOST_SHARE * machine.free_host_memory()))
        try:
            with self._ledger.spending():
                guard = SampleGuard(self.dataset, self.collate, int(allowed_s / _ITEM_S), most_bytes)
        except Exception as error:
            self.give_up(f"checking it failed ({describe(error, 120)})")
            return
        if guard.was_cut_short:
            self._retry_s = _PAYBACK * self._ledger.elapsed_s
        elif guard.obstacle:
            self.give_up(guard.obstacle)
        else:
            self.guard, self.fetcher = guard, Fetcher(self.dataset, self.collate, guard, self.exact)
            if guard.reads_unseen_files:
                self.stop_keeping("it reads files in a way that would hide a change to them")

    def check(self, indices: Sequence[int] | None) -> None:
        """Drop all that was loaded if the data set has changed."""
        if self.guard is not None and (changed := self.guard.change(indices)):
            self._changes, self._hits = 0 if self._hits > _JUDGED_BATCHES else self._changes + 1, 0
            self.release()
            if self._changes > _MOST_CHANGES:
                self.give_up(f"{changed} keeps changing")

    @property
    def _worker_count(self) -> int:
        step_s = max(1e-4, min(self.gaps, default=0.0) / (_HOPED_GAIN if cuda.devices_in_use() else 1))
        needed = math.ceil(self.batch_s / step_s) + 1
        return max(1, min(_MOST_WORKERS, max(2, machine.cores() - 1), needed))

    def _worth_workers(self) -> bool:
        if not self._may_fork or self.batch_s < max(_SLOW_BATCH_S, LIKELY * min(self.gaps, default=0.0)):
            return False
        cost_s = _WORKER_S * self._worker_count
        return self._left_s > _PAYBACK * cost_s and self._ledger.affords(cost_s, self._horizon_s)

    def workers_to_start(self) -> int:
        """For a loader that has none."""
        if self.guard is None or self._may_keep:
            return 0
        return self.pool.count if self.pool else self._worker_count * self._worth_workers()

    @property
    def keeps(self) -> bool:
        return self.guard is not None and self._may_keep

    @property
    def keeps_on_gpu(self) -> bool:
        return self.cache is not None and self._finisher.device.type == "cuda" and not self._finisher.finishes_first

    @property
    def has_almost_all(self) -> bool:
        return self.cache is not None and self.cache.has.mean() >= _ALMOST_ALL

    def stop_keeping(self, reason: str) -> None:
        self._may_keep, self.cache = False, None
        self._ledger.decline(CACHE, self.name, reason)

    def stop_forking(self, reason: str) -> None:
        self._may_fork = False
        self.close_pool()
        if reason:
            self._ledger.decline(WORKERS, self.name, reason)

    def give_up(self, reason: str) -> None:
        self._ledger.decline(CACHE, self.name, reason)
        self.off = True
        self.release()

    def close_pool(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close()

    def release(self) -> None:
        self.close_pool()
        self.guard = self.fetcher = self.cache = None
        self._finisher = Finisher()

    def judge_cache(self, seconds: float, plain_s: float) -> None:
        if len(self._served) < _JUDGED_BATCHES and self._hits > len(self._served):
            self._served.append(seconds / plain_s)
            if len(self._served) == _JUDGED_BATCHES and statistics.median(self._served) > 1:
                self.stop_keeping("it was no faster than loading")

    # Loading.

    def load_plainly(self, indices: Sequence[Any]) -> Any:
        began = clock()
        samples = [self.dataset[index] for index in indices]
        collating = clock()
        batch = self.collate(samples)
        self.note(Loaded(samples_s=collating - began, collate_s=clock() - collating), len(indices))
        return batch

    def _slice(self, indices: Sequence[int]) -> list[torch.Tensor] | None:
        dataset, indices = innermost(self.dataset), innermost_indices(self.dataset, indices)
        if type(dataset) is not TensorDataset or not all(type(each) is torch.Tensor for each in dataset.tensors):
            return None
        rows = torch.from_numpy(np.array(list(map(int, indices)), dtype=np.int64))
        if int(rows.min()) < 0 or int(rows.max()) >= min(map(len, dataset.tensors)):
            return None
        self._ledger.apply(SLICES, self.name)
        return [pinning.gather(each, rows) for each in dataset.tensors]

    def _can_look_up(self, indices: Sequence[Any]) -> bool:
        whole = set(map(type, indices)) <= {int, np.int64}
        return bool(whole and indices and min(indices) >= 0 and max(indices) < len(self.dataset))

    def get_ready(self, indices: Sequence[int], random: np.random.Generator) -> None:
        """Finish a batch that has been kept whole. None of the user's code runs, and ``load`` still checks it."""
        cache = self.cache
        if isinstance(cache, ColumnCache) and self._can_look_up(indices) and not cache.missing(indices):
            with contextlib.suppress(Unfinished):  # It is met again in its turn.
                cache.ready.append((indices, self._finish(lambda: cache.get(indices), random, one_by_one=False)))

    def load(self, indices: Sequence[int], random: np.random.Generator, checks: bool) -> Any:
        """In this process. With ``checks``, a change of the data set since the last batch counts."""
        if self.off or not (self.slices or self.keeps) or not self._can_look_up(indices):
            return self.load_plainly(indices)
        if self.slices:
            return (self.batches >= _TIMED_BATCHES and self._slice(indices)) or self.load_plainly(indices)
        if checks:
            self.check(indices)
        cache, fetcher = self.cache, self.fetcher
        if fetcher is None:
            return self.load_plainly(indices)
        missing = cache.missing(indices) if cache else list(indices)
        if not missing:
            self._hits += 1
            self._ledger.apply(CACHE, self.name)
            if cache and (batch := cache.take_ready(indices)) is not None:
                return batch
            return self._finish(lambda: cache and cache.get(indices), random, isinstance(cache, SampleCache))
        if not checks and self.guard is not None and not self.guard.holds():
            with self.guard.as_it_was():
                if not self.guard.change(indices):  # Half of the old data set could pair a sample with another's label.
                    return self.load_plainly(indices)
            return self.load_plainly(indices)
        missing = list(indices) if len(missing) == len(set(indices)) else missing
        one_by_one = self.collate is not default_collate or isinstance(cache, SampleCache)
        loaded = fetcher.samples(missing) if one_by_one else fetcher[missing, True]
        if len(missing) == len(indices):
            return self.accept(indices, loaded, random)
        assert cache is not None
        self._prepare(loaded, random)
        if not self._keep(missing, loaded):
            return self.load_plainly(indices)
        self._review(loaded)
        return self._finish(lambda: cache.get(indices), random, one_by_one)

    def accept(self, indices: Sequence[int], loaded: Loaded, random: np.random.Generator) -> Any:
        """A whole batch that has just been loaded, here or by a worker."""
        self._finisher.choose(loaded.batch, self.batch_size, len(self.dataset))
        self._prepare(loaded, random)
        self.note(loaded, len(indices))
        self._review(loaded)
        if self.keeps and self._can_look_up(indices):
            self._keep(indices, loaded)
        one_by_one = loaded.samples is not None
        return self._finish(lambda: loaded.samples if one_by_one else loaded.batch, random, one_by_one)

    def _review(self, loaded: Loaded) -> None:
        if loaded.effect and not self.off:
            self._ledger.decline(CACHE, self.name, f"loading a sample {loaded.effect}")
            self.off, self._may_keep, self.cache = True, False, None
        elif loaded.drew and self._may_keep:
            self.stop_keeping("loading a sample draws random numbers")
        self.off |= loaded.drew and self.exact

    def _new_cache(self, loaded: Loaded, count: int) -> Cache:
        size, most = len(self.dataset), int(_HOST_SHARE * machine.free_host_memory())
        if loaded.samples is not None:
            assert self.guard is not None
            return SampleCache(size, most, self.guard)
        if self.collate is not default_collate or not has_columns(loaded.batch, count):
            raise Unfit("its batches are not made of tensors with a row for each sample")
        home = self._finisher.device
        if self._finisher.has_images:
            self._ledger.apply(BATCHED, self.name)
        if any(each.is_cuda for each in autograd.tensors_in(loaded.batch)):
            most = min(most, int(_GPU_SHARE * machine.gpu_room(autograd.tensors_in(loaded.batch)[0].device)[0]))
        return ColumnCache(size, most, home, int(_GPU_SHARE * machine.gpu_room(home)[0]) if home.type == "cuda" else 0)

    def _keep(self, indices: Sequence[int], loaded: Loaded) -> bool:
        try:
            with self._finisher.on_stream():
                self.cache = self.cache or self._new_cache(loaded, len(indices))
                self.cache.put(indices, loaded)
        except Exception as error:
            self.stop_keeping(str(error) if isinstance(error, Unfit) else f"keeping them failed ({describe(error)})")
            return False
        return True

    def _prepare(self, loaded: Loaded, random: np.random.Generator) -> None:
        try:
            self._finisher.prepare(loaded, random)
        except Exception as error:
            raise Unfinished(describe(error)) from None

    def _finish(self, get: Callable[[], Any], random: np.random.Generator, one_by_one: bool) -> Any:
        if one_by_one:
            return self.collate(get())
        try:
            with self._finisher.on_stream():
                return self._finisher.finish(get(), random)
        except Exception as error:
            raise Unfinished(describe(error)) from None


class Unfinished(Exception):
    """The batched transforms have failed, on samples that can be loaded again."""
