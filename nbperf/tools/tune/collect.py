"""A short run of the original: what it uses, where its step is written, and where its time goes."""

from __future__ import annotations

import collections
import contextlib
import functools
import linecache
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbperf._compat import autograd
from nbperf.hardware import machine
from nbperf.observe import watch
from nbperf.observe.usercode import frames, is_ours, is_user_file
from nbperf.observe.watch import Observer, Watcher
from nbperf.sandbox.first_run import StepLimit
from nbperf.speedups import saturation
from nbperf.speedups.data.workers import DatasetGuard

#: The user's own frames, outermost first, each with its line.
Stack = list[tuple[FrameType, int]]
_MOST_STACKS = 64
#: So many of a loader's passes are checked for changes to its data set. The first may only take a look.
_CHECKED_PASSES = 2


@dataclass
class Site:
    """The lines of one function, or of the cell, that call the model, run backward and update the weights."""

    code: CodeType
    calls: set[int] = field(default_factory=set)
    backwards: set[int] = field(default_factory=set)
    updates: set[int] = field(default_factory=set)
    #: Whether one line here runs several steps.
    hides_loop: bool = False

    @property
    def hides_step(self) -> bool:
        """Whether a line here calls other code, which runs both the forward and the backward pass."""
        lines = (linecache.getline(self.code.co_filename, line) for line in self.calls & self.backwards)
        return any("backward" not in line for line in lines)


@dataclass
class _CheckedPass:
    loader: int
    guard: DatasetGuard


def _stack() -> Stack:
    inside = []
    for frame in frames(sys._getframe()):
        if frame.f_code is Watcher.run.__code__:
            break
        if is_user_file(frame.f_code.co_filename):
            inside.append((frame, frame.f_lineno))
    return inside[::-1]


def _host_random_state() -> object:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class CellProfile(Observer):
    def __init__(self) -> None:
        self.watcher: Watcher
        #: This keeps those alive that the run has built.
        self.models: dict[int, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        self.loaders: list[DataLoader[Any]] = []
        #: Where each optimizer or loader that the run builds itself is built: a file and a line, by its id.
        self.built: dict[int, tuple[str, int]] = {}
        #: For each loader, by its id, why workers would change its data.
        self.no_workers: dict[int, str] = {}
        self._passes: collections.Counter[int] = collections.Counter()
        #: By the id of a pass's iterator.
        self._checked: dict[int, _CheckedPass] = {}
        #: For each model that has been trained, by its id: whether 16 bits would round a probability to 1.
        self.saturates: dict[int, bool] = {}
        self.takes_fused = True
        #: The time that this observer's own checks took.
        self.own_s = 0.0
        self.shapes: set[object] = set()
        self.layer_calls = 0
        self.autocasts = self.scales = self.sparse = self.random_data = self.updates_by_closure = False
        #: Host seconds by activity, and the wait for the GPU to catch up at the end.
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.drain_s = 0.0
        self._stacks: list[tuple[str, int, Stack]] = []
        self._limit = StepLimit()
        self._began: list[float] = []
        self._fetches = 0
        self._before_fetch: object = None

    def install(self, watcher: Watcher) -> None:
        def noting(build: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(build)
            def noted(built: object, /, *args: Any, **kwargs: Any) -> None:
                outside = (each for each in frames(sys._getframe(1)) if not is_ours(each.f_code.co_filename))
                caller = next(each for each in outside if each.f_locals.get("self") is not built)
                self.built[id(built)] = caller.f_code.co_filename, caller.f_lineno
                build(built, *args, **kwargs)

            return noted

        self.watcher, watcher.layers = watcher, True
        for kind in (Optimizer, DataLoader):
            watcher.patches.wrap(kind, "__init__", noting)

    def finish(self) -> None:
        began = time.perf_counter()
        machine.synchronize()
        self.drain_s = time.perf_counter() - began
        self._checked.clear()

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.own_s += time.perf_counter() - began

    def descend(self, module: nn.Module) -> None:
        self.layer_calls += next(module.children(), None) is None

    def boundary(self, done: int) -> None:
        self.watcher.layers = False
        if self._limit.reached(self.watcher.steps):
            self.watcher.stop()

    def enter(self, activity: str, subject: Any, detail: Any) -> None:
        noted = activity in (watch.BACKWARD, watch.UPDATE) and not self.watcher.nested
        if activity is watch.CALL and self.watcher.discovery.model_of(subject)[1]:
            self.models.setdefault(id(model := self.watcher.discovery.model_of(subject)[0]), model)
            noted = torch.is_grad_enabled() or self.watcher.steps.settled
            activity = watch.CALL if torch.is_grad_enabled() else watch.EVALUATION_CODE
            self.autocasts |= torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
            self.shapes.add((id(subject), *(each.shape for each in autograd.tensors_in(detail) if not each.is_nested)))
        elif activity is watch.UPDATE:
            self.updates_by_closure |= detail is True
            self.takes_fused &= self.watcher.takes_fused()
            if not any(subject is each for each in self.optimizers):
                self.optimizers.append(subject)
        elif isinstance(subject, torch.amp.GradScaler):
            self.scales |= subject.is_enabled()
        elif isinstance(subject, DataLoader) and not any(subject is each for each in self.loaders):
            self.loaders.append(subject)
        elif isinstance(subject, autograd.LoaderIterator):
            self._fetches += 1
            self._before_fetch = _host_random_state() if self._fetches == 2 else None  # The first one shuffles.
        if noted and len(self._stacks) < _MOST_STACKS:
            self._stacks.append((activity, self.watcher.steps.count, _stack()))
        self._began.append(time.perf_counter())

    def leave(self, activity: str, subject: Any, result: Any) -> None:
        self.seconds[activity] += time.perf_counter() - self._began.pop()
        if isinstance(subject, (DataLoader, autograd.LoaderIterator)):
            with self._own_work():
                self._check_dataset(subject, result)
        if activity is watch.CALL and torch.is_grad_enabled():
            model = id(self.watcher.discovery.model_of(subject)[0])
            if model in self.models and model not in self.saturates:
                with self._own_work():
                    self.saturates[model] = saturation.harms_behind(autograd.tensors_in(result))
        if activity is watch.FETCH and self._before_fetch is not None:
            self.random_data, self._before_fetch = self._before_fetch != _host_random_state(), None
        elif activity is watch.UPDATE and self.watcher.steps.count < 2:
            weights = (weight for group in getattr(subject, "param_groups", ()) for weight in group["params"])
            self.sparse |= any(weight.grad is not None and weight.grad.is_sparse for weight in weights)

    def _check_dataset(self, subject: Any, result: Any) -> None:
        """After a pass has begun, and after each of its batches."""
        if isinstance(subject, DataLoader):
            self._passes[id(subject)] += 1
            self._checked.pop(id(result), None)
            if self._passes[id(subject)] <= _CHECKED_PASSES:
                self._checked[id(result)] = _CheckedPass(id(subject), DatasetGuard(subject))
        elif result is not None and (one := self._checked.get(id(subject))) and not self.no_workers.get(one.loader):
            self.no_workers[one.loader] = one.guard.after_batch()

    def sites(self) -> list[Site]:
        """Each frame that holds the whole step, innermost first. The cell's statements count as one frame."""
        trains = any(activity is watch.BACKWARD for activity, _, _ in self._stacks)
        events = [each for each in self._stacks if not trains or each[0] is not watch.EVALUATION_CODE]
        self._stacks, found = [], []
        for depth in range(min((len(stack) for _, _, stack in events), default=0)):
            codes = {stack[depth][0].f_code for activity, _, stack in events if activity is not watch.UPDATE}
            if not codes or (len(codes) > 1 and depth):
                break
            site = Site(codes.pop())
            steps: dict[object, set[int]] = {}
            for activity, step, stack in events:
                if not depth or stack[depth][0].f_code is site.code:
                    {watch.BACKWARD: site.backwards, watch.UPDATE: site.updates}.get(activity, site.calls).add(
                        stack[depth][1]
                    )
                    steps.setdefault(stack[depth + 1][0] if depth + 1 < len(stack) else None, set()).add(step)
            several = any(len(each) > 1 for callee, each in steps.items() if callee or trains)
            site.hides_loop = several and (site.hides_step or not trains)
            found.append(site)
        return found[::-1]
