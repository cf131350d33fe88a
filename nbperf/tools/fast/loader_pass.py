"""One pass over a loader: an iterator that follows the user's sampler, and gives the batches that theirs would."""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import statistics
import threading
import weakref
from collections.abc import Sequence
from time import perf_counter as clock
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from nbperf._compat import graphs, loading, modes
from nbperf._compat.dynamo import untraced
from nbperf.errors import describe
from nbperf.observe import loaders
from nbperf.speedups.data import batch_order
from nbperf.speedups.data.batch_order import Lookahead
from nbperf.speedups.data.draws import just_seeded
from nbperf.speedups.data.fetch import Loaded
from nbperf.speedups.data.pool import Pool
from nbperf.tools.fast import idle_workers
from nbperf.tools.fast.batch_source import CACHE, RECEIVING_S, WORKERS, BatchSource, Unfinished
from nbperf.tools.fast.ledger import LOADERS, Ledger

#: Workers that fast has added are waited for so long, and as long as so many batches take to load.
_PATIENCE_S, _PATIENCE_BATCHES = 5.0, 50
#: Workers that fast has added are judged after this many batches.
_JUDGED_BATCHES = 24
#: A kept batch that takes this long to finish is worth finishing while the GPU is still busy.
_WORTH_READY_S = 1.5e-4


def may_evaluate(loader: DataLoader[Any]) -> bool:
    return not torch.is_grad_enabled() or type(loader.sampler) is data.SequentialSampler


class LoaderPass:
    """Once its source is off, as after the cell, it loads as the loader itself would."""

    def __init__(self, loader: DataLoader[Any], source: BatchSource, ledger: Ledger, number: int) -> None:
        began, spent = clock(), ledger.spent_s
        self._loader, self._source, self._ledger, self._exact = loader, source, ledger, source.exact
        batches: Any = loader.batch_sampler
        self._lookahead = Lookahead(batches) if not loader.num_workers and Lookahead.suits(batches) else None
        self._batches = batch_order.start(self._lookahead or batches)
        self._generator = torch.Generator().set_state((loader.generator or torch.default_generator).get_state())
        seeded = not loading.has_live_workers(loader)  # Persistent workers are seeded only once.
        seed = loading.draw_base_seed(loader.generator if seeded else self._generator)
        if seeded and source.guard is not None and idle_workers.keeps_its_dataset(loader):
            with ledger.spending():
                idle_workers.start(loader, source.guard, seed)
        if loader.num_workers and seeded:  # torch starts the sampler again once it has started workers.
            self._batches = batch_order.start(batches)
        # Two loaders with one seed have one order, but without workers of their own not the same augmentation.
        self._random = np.random.default_rng([seed, torch.initial_seed(), number])
        if not loader.num_workers:
            self._generator.manual_seed(int(self._random.integers(2**62)))
        self._own_workers, self._pins = loader.num_workers, loader.pin_memory and torch.cuda.is_available()
        self._unused_seeds = just_seeded() if may_evaluate(loader) and not loader.num_workers else set()
        self._pool: Pool | None = None
        self._periods: list[float] = []
        #: The batches that the sampler has given and the loop has not had. While there are workers, those load them.
        self._ahead: collections.deque[Sequence[int]] = collections.deque()
        self._handed_out: float | None = None
        self._left_at = self._before_s = 0.0
        #: What the last batch has taken, and what has gone into the next one so far.
        self._last_s = self._ready_s = 0.0
        self._starts_workers = self._owns_pool = False
        self._thread = threading.get_ident()
        if self._own_workers and not self._is_settled:  # That sampler may just have changed the data set.
            source.check(None)
        if self._own_workers and source.guard is not None and not source.has_almost_all:
            self._use_workers(self._own_workers, prefetch_factor=loader.prefetch_factor)
        elif self._own_workers:  # Those would have asked the sampler by now.
            source.close_pool()
            self._ahead += itertools.islice(self._batches, self._own_workers * (loader.prefetch_factor or 1))
            source.stand_ins.add(self)
        self._opening_s = clock() - began - (ledger.spent_s - spent)

    def __iter__(self) -> LoaderPass:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A later trial takes a copy, which starts over as one of torch's iterator does there."""
        return iter, (self._loader,)

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def has_workers(self) -> bool:
        return self._pool is not None

    @property
    def has_more(self) -> bool:
        """Of a pass that has workers, or whose loader has."""
        return bool(self._ahead)

    def _shutdown_workers(self) -> None:
        """As on torch's iterator, where code that frees memory calls it."""
        if self._pool is not None and (self._owns_pool or self._ahead):
            self._source.close_pool() if self._pool is self._source.pool else self._pool.close()
        self._batches, self._ahead, self._pool = iter(()), collections.deque(), None

    def take_over_workers(self) -> None:
        """Those that the user has asked for stay until this pass ends, also after the cell."""
        if self._own_workers:
            self._source.pool, self._owns_pool = None, True

    def _use_workers(self, count: int, **options: Any) -> None:
        source = self._source
        assert source.fetcher is not None
        if source.pool is not None and (source.pool.count != count or (self._exact and self._own_workers)):
            source.close_pool()
        elif source.pool is not None or not self._own_workers:
            self._ledger.apply("lasting workers" if self._own_workers else WORKERS, source.name)
        self._starts_workers = source.pool is None
        self._pool = source.pool = source.pool or Pool(source.fetcher, count, self._generator, self._pins, **options)
        self._pool.start(self._batches, stop_early=source.keeps)
        self._ahead = self._pool.ordered
        source.owner = weakref.ref(self)

    def _leave_workers(self) -> None:
        self._ahead, self._pool = self._ahead.copy(), None

    @property
    def _is_settled(self) -> bool:
        return batch_order.is_settled(self._loader.batch_sampler)

    def _may_add_workers(self) -> bool:
        # Draws that follow a seed are meant to repeat. The first batch shows whether loading makes them.
        if self._unused_seeds and (self._handed_out is None or not self._unused_seeds <= just_seeded()):
            return False
        forks = loaders.start_method(self._loader) == "fork" and not multiprocessing.current_process().daemon
        return self._is_settled and forks and not self._ahead and not self._source.off and not self._source.is_taken

    def get_ready(self) -> None:
        """After an update. The loop may be about to wait for the GPU, which would then wait for the next batch."""
        source = self._source
        if self._last_s < _WORTH_READY_S or self._ready_s or self._pool or source.off or source.cache is None:
            return
        if graphs.started() and modes.allows_own_work():
            began = clock()
            if indices := self._ahead[0] if self._ahead else self._lookahead and self._lookahead.next_indices():
                source.get_ready(indices, self._random)
            self._ready_s = clock() - began
            self._ledger.saved_s[LOADERS] -= self._ready_s

    def _receive(self, pool: Pool) -> tuple[Sequence[int], Loaded | None]:
        """Without a batch, it has to be loaded here."""
        source, indices = self._source, pool.ordered[0]
        if self._own_workers:
            return indices, pool.receive()
        source.check(indices)
        if source.pool is not pool:
            return pool.ordered.popleft(), None
        try:
            loaded = pool.receive()
        except Exception as error:
            source.stop_forking(f"a worker failed ({describe(error, 120)})")
            return indices, None
        if loaded.effect or (loaded.drew and self._exact):
            source.stop_forking(f"loading a sample {loaded.effect or 'draws random numbers'}")
            return indices, None
        return indices, loaded

    def _next(self) -> tuple[Sequence[int], Any]:
        source = self._source
        if self._pool is not None and source.pool is not self._pool and not self._owns_pool:
            self._leave_workers()
        if not self._own_workers and self._pool is None:
            if source.worth_a_guard():
                source.build_guard(0)
            if (count := source.workers_to_start()) and self._may_add_workers():
                with self._ledger.spending():
                    self._use_workers(count, timeout=_PATIENCE_S + _PATIENCE_BATCHES * source.batch_s)
        loaded = None
        if self._pool is not None:
            if not self._ahead:
                raise StopIteration
            indices, loaded = self._receive(self._pool)
            if loaded is None:
                self._leave_workers()
        else:
            self._ahead += itertools.islice(self._batches, 1 if self._own_workers else not self._ahead)
            if not self._ahead:
                raise StopIteration
            indices = self._ahead.popleft()
        source.batch_size = max(source.batch_size, len(indices))
        try:
            if loaded is not None:
                return indices, source.accept(indices, loaded, self._random)
            return indices, source.load(indices, self._random, checks=not self._own_workers)
        except Unfinished as error:
            source.give_up(f"transforming a whole batch failed ({error})")
        return indices, source.load_plainly(indices)

    @untraced
    def __next__(self) -> Any:
        source, ledger = self._source, self._ledger
        began, spent, gap_s = clock(), ledger.spent_s, None
        if self._handed_out is not None:
            gap_s = ledger.plain_clock() - self._handed_out
            source.gaps.append(max(0.0, began - self._left_at))
        if source.batches == 1 and not source.off:
            source.planned = max(*ledger.planned(), len(self._loader) if self._is_settled else 0)
        if threading.get_ident() != self._thread and not source.off:
            source.off = True
            ledger.decline(CACHE, source.name, "another thread takes its batches")
        was_plain, fetcher = self._pool is None and not (source.keeps or source.slices), source.fetcher
        try:
            indices, batch = self._next()
        except StopIteration:
            if self._owns_pool and self._pool is not None:
                self._pool.close()
            raise
        except KeyboardInterrupt:  # A batch may have been received in part.
            if self._pool is source.pool:
                source.close_pool()
            raise
        batch = loading.pinned(batch) if self._pins else batch
        source.batches += 1
        seconds = clock() - began - (ledger.spent_s - spent)
        self._last_s, self._ready_s = seconds + self._ready_s, 0.0
        if self._own_workers or not was_plain or source.fetcher is not fetcher:
            self._account(len(indices), seconds, gap_s)
        self._handed_out, self._left_at = ledger.plain_clock(), clock()
        return batch

    def _account(self, count: int, seconds: float, gap_s: float | None) -> None:
        """``gap_s`` is what the loop as written would have taken since the last batch, or ``None`` before the first."""
        source, workers = self._source, self._own_workers
        plain_s = whole_s = source.sample_s * count
        if gap_s is None:
            seconds += self._opening_s
            self._ledger.spared_workers |= bool(
                workers and not (self._starts_workers or self._loader.persistent_workers)
            )
            if workers and self._pool is not None and self._starts_workers and not source.startup_s:
                source.startup_s = seconds
            plain_s = max(plain_s, source.startup_s) if workers else plain_s
        elif workers:
            plain_s = max(RECEIVING_S, plain_s / workers - gap_s)
        self._ledger.saved_s[LOADERS] += plain_s - seconds
        if self._pool is None:
            loading_s = whole_s / (workers or 1) + source.startup_s * count / len(source.dataset)
            source.judge_cache(max(seconds, self._last_s), max(1e-9, loading_s))
        elif not workers and len(self._periods) < _JUDGED_BATCHES and gap_s is not None:
            self._periods.append(seconds + source.gaps[-1])
            if len(self._periods) == 1:
                self._before_s = whole_s + statistics.median(source.gaps)
            elif len(self._periods) == _JUDGED_BATCHES and statistics.median(self._periods) > self._before_s:
                source.stop_forking("the loop was no faster with them")
