"""Gathering facts from the live objects of a run."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Sized
from typing import Any

import psutil
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler, TensorDataset

from nbperf._compat import autograd, cuda, dynamo, flags
from nbperf.hardware import machine
from nbperf.observe import loaders
from nbperf.observe.frameworks import BatchSource
from nbperf.observe.usercode import is_user_file
from nbperf.observe.workload import Workload
from nbperf.profiles.facts import RunFacts, Site, Source
from nbperf.report.findings import Where
from nbperf.speedups.data.workers import DatasetGuard
from nbperf.speedups.optimizer import can_fuse

_MOST_SITES = 64
#: Each keeps its data set alive.
_MOST_GUARDS = 4
_MOST_SAMPLES = 256
#: A data set is checked for changes at the start of this many passes, within them, and at the end.
_CHECKED_PASSES = 3


def _describe_loader(loader: DataLoader[Any], source: Source) -> None:
    dataset = loaders.innermost_dataset(loader)
    source.start_method, source.unimportable = loaders.start_method(loader), loaders.unimportable(loader)
    source.workers, source.pinned, source.persistent = loader.num_workers, loader.pin_memory, loader.persistent_workers
    source.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    source.in_memory = type(dataset) is TensorDataset
    source.shuffles = not isinstance(loader.sampler, SequentialSampler)
    source.streams = isinstance(dataset, IterableDataset)
    source.pass_length = (
        len(loader.batch_sampler)
        if type(loader.batch_sampler) is BatchSampler and isinstance(loader.sampler, Sized)
        else None
    )
    if (code := getattr(loader.collate_fn, "__code__", None)) and is_user_file(code.co_filename):
        source.collate = code.co_name


def _rows(arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> int:
    """The number of samples in a call: the first tensor's first dimension, or a graph batch's graphs."""
    args = arguments[0]
    if args and type(args[0]) is torch.Tensor:
        # A vector of floats is one sample's features, and a vector of indices is a batch.
        return args[0].shape[0] if args[0].dim() > args[0].is_floating_point() else 0
    if args and hasattr(type(args[0]), "num_graphs"):
        return int(args[0].num_graphs)
    return next(
        (tensor.shape[0] for tensor in autograd.tensors_in(arguments) if tensor.dim() and not tensor.is_nested), 0
    )


def _precision(model: torch.nn.Module) -> str:
    """The fastest precision that the model's matrix operators may use, whose peak is the fair one to compare with."""
    weight = next(model.parameters(), None)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else getattr(weight, "dtype", None)
    if dtype is torch.float32:
        convolves = any("Conv" in type(part).__name__ and hasattr(part, "kernel_size") for part in model.modules())
        return "tf32" if flags.tf32_allowed("conv" if convolves else "matmul") else "float32"
    return str(dtype or "").removeprefix("torch.")


class Inspector:
    def __init__(self, workload: Workload) -> None:
        self.facts = RunFacts()
        self._workload = workload
        self._process = psutil.Process()
        self._sources: dict[object, Source] = {}
        self._iterators: dict[int, Source] = {}
        self._fresh: set[int] = set()
        self._guards: dict[int, tuple[Source, DatasetGuard]] = {}
        self._unused: dict[int, tuple[Source, float]] = {}
        self._places: dict[tuple[str, int], Where] = {}
        self._optimizers: set[int] = set()
        self._guard_failures = dynamo.guard_failure_counts()
        self._rows = self._described = 0
        self._step_rows: list[int] = []
        self._sample_every, self._next_sample = 1, 0.0

    def here(self) -> Where:
        """The user's line that is running."""
        frame: Any = sys._getframe(1)
        while frame is not None and not is_user_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return Where()
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._places:
            self._places[key] = self._workload.where(*key, frame.f_code.co_name)
        return self._places[key]

    def _source(self, key: object, describe: Callable[[Source], None]) -> Source:
        if key not in self._sources:
            source = Source(self.here())
            describe(source)
            if len(self._sources) >= _MOST_SITES:
                return source
            self._sources[key] = source
            self.facts.sources.append(source)
        return self._sources[key]

    def fetched(self, subject: Any, result: Any, seconds: float) -> Site | None:
        source = self._iterators.get(id(subject))
        if isinstance(subject, DataLoader):
            # By data set, since a loader is often built anew in each epoch.
            source = self._source(
                (id(subject.dataset), subject.batch_size, subject.num_workers),
                lambda new: _describe_loader(subject, new),
            )
            source.passes += 1
            self._check_dataset(subject, source)
            if len(self._iterators) > 4 * _MOST_SITES:
                self._iterators.clear()
                self._fresh.clear()
            self._iterators[id(result)] = source
            self._fresh.add(id(result))
        elif isinstance(subject, BatchSource):
            source = self._source(subject.key, lambda new: None)
            vars(source).update(subject.facts)
        if source is None:
            return None
        source.calls += 1
        source.seconds += seconds
        is_batch = result is not None and not isinstance(subject, DataLoader)
        if is_batch and source.passes <= _CHECKED_PASSES and id(source) in self._guards:
            source.no_workers = source.no_workers or self._guards[id(source)][1].after_batch()
        if source.passes > 1 and (isinstance(subject, DataLoader) or id(subject) in self._fresh):
            source.restart_s += seconds
        self._fresh.discard(id(subject))
        self._unused[id(source)] = source, self._unused.get(id(source), (source, 0.0))[1] + seconds
        return source

    def _check_dataset(self, loader: DataLoader[Any], source: Source) -> None:
        """Only where the advice could be to use workers, or to keep them."""
        if source.passes == 1 and not source.persistent and (source.workers or not source.in_memory):
            if len(self._guards) < _MOST_GUARDS:
                self._guards[id(source)] = source, DatasetGuard(loader)
            else:
                source.no_lasting_workers = "the run has too many data sets to check each for changes"
        elif source.passes <= _CHECKED_PASSES and id(source) in self._guards:
            guard = self._guards[id(source)][1]
            guard.begin_pass()
            if why := guard.why_no_lasting_workers():  # That is no change within the new pass.
                source.no_lasting_workers = source.no_lasting_workers or why
                self._guards[id(source)] = source, DatasetGuard(loader)

    def finish(self) -> None:
        for source, guard in self._guards.values():
            source.no_lasting_workers = source.no_lasting_workers or guard.why_no_lasting_workers()
        self._guards.clear()

    def evaluated(self) -> None:
        """The batches that no step has used went into an evaluation."""
        for source, seconds in self._unused.values():
            source.evaluation_s += seconds
        self._unused.clear()

    def batch(self, model: torch.nn.Module, arguments: Any) -> None:
        """A batch enters its first model. It counts once ``used`` says that it was part of a step."""
        if self._described != id(model) and not self.facts.batches:
            self._described, self.facts.precision = id(model), _precision(model)
            self.facts.sequence_first = any(getattr(part, "batch_first", True) is False for part in model.modules())
        self._rows = _rows(arguments)

    def used(self) -> None:
        self._unused.clear()
        if self._rows:
            self._step_rows.append(self._rows)
            self._rows = 0

    def end_step(self, seen_whole: bool) -> None:
        rows, self._step_rows, facts = self._step_rows, [], self.facts
        if seen_whole:
            facts.steps += 1
            facts.batches += len(rows)
            facts.rows += sum(rows)
            facts.most_rows = max([facts.most_rows, *rows])

    def waited(self, call: str, seconds: float) -> Site:
        where = self.here()
        site = self.facts.syncs.setdefault((call, where), Site(where))
        site.calls += 1
        site.seconds += seconds
        return site

    def uploading(self, tensor: Any, blocking: bool) -> None:
        where = self.facts.upload = self.here()
        if blocking and isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.is_pinned():
            self.facts.blocking_copies.setdefault(where, Site(where)).calls += 1

    def updating(self, optimizer: Any, trainer_takes_fused: Callable[[], bool]) -> None:
        if id(optimizer) in self._optimizers or len(self._optimizers) > _MOST_SITES:
            return
        self._optimizers.add(id(optimizer))
        if can_fuse(optimizer) and trainer_takes_fused():
            groups = optimizer.param_groups
            # Plain SGD is one pass over the weights already.
            several_passes = type(optimizer) is not torch.optim.SGD or any(group["momentum"] for group in groups)
            if several_passes and not any(group.get("fused") for group in groups):
                self.facts.unfused, self.facts.optimizer = type(optimizer).__name__, self.here()

    def compiled(self, step: int, seconds: float) -> None:
        """Only a compile that follows a failed guard is a recompile: a first evaluation compiles too."""
        facts = self.facts
        reason = dynamo.new_guard_failure(self._guard_failures)
        if reason:
            self._guard_failures = dynamo.guard_failure_counts()
        if reason and step > 1 and not re.search("grad_mode|training|requires_grad", reason):
            facts.compiles.append((step, seconds))
            facts.recompile_reason, facts.compile_site = reason, self.here()

    def sample_memory(self, step: int) -> None:
        """Often enough to see a trend, and never so often that a fast loop would feel it."""
        samples, now = self.facts.memory, time.perf_counter()
        if samples and (step < samples[-1][0] + self._sample_every or now < self._next_sample):
            return
        on_gpu = sum(cuda.allocated(index) for index in cuda.devices_in_use())
        samples.append((step, self._process.memory_info().rss, on_gpu, machine.heap_in_use()))
        cost = time.perf_counter() - now
        self._next_sample = now + (10 * cost if len(samples) < 16 else max(0.1, 400 * cost))
        if len(samples) >= _MOST_SAMPLES:
            self._sample_every = max(2 * self._sample_every, 2 * (samples[-1][0] - samples[0][0]) // len(samples))
            del samples[1::2]
