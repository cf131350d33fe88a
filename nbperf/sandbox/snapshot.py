"""Everything in memory that a workload can change, saved before it runs and restored in place."""

from __future__ import annotations

import collections
import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nbperf._compat import accelerate, cuda, plots
from nbperf._compat.flags import Flags
from nbperf._compat.interrupts import deferred
from nbperf.observe.reach import is_frame, reach
from nbperf.observe.workload import Workload
from nbperf.sandbox import saved_objects
from nbperf.sandbox.saved_data import SavedContainers
from nbperf.sandbox.saved_tensors import SavedTensors
from nbperf.sandbox.stand_ins import StandIns

#: Data that no trial has changed is looked through again for at most this share of the time.
_RECHECK_SHARE = 0.05


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The collector would walk a large heap again and again while it is copied."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Snapshot:
    """Raises ``NbperfError`` where the copy fits nowhere.

    A snapshot ``within`` another leaves large data to that one. Until ``close``, objects that could not be put
    back are replaced by ``stand_ins``.
    """

    def __init__(
        self,
        workload: Workload,
        *,
        within: Snapshot | None = None,
        stand_ins: StandIns | None = None,
    ) -> None:
        self._workload = workload
        self._outer: Snapshot | None = within
        self._stand_ins = stand_ins or StandIns({}, lambda blocked: None)
        self._flags = Flags()
        generators = (random, np.random, torch.default_generator, *cuda.generators())
        self._process = [saved_objects.save_process(), accelerate.save_state()]
        self._process += map(saved_objects.save_generator, generators)
        self._undo: list[tuple[str, Callable[[], object]]] = []
        self._known: dict[int, object] = {id(workload.namespace): workload.namespace}
        self._containers = SavedContainers()
        self._frames: list[saved_objects.SavedFrame] = []
        #: Functions that put large data back, by whether trials have been seen to change that data.
        self._data: dict[bool, list[Callable[[], bool]]] = {True: [], False: []}
        self._next_recheck = 0.0
        self._failed: set[str] = set()
        self.tensors: SavedTensors = SavedTensors(self._outer.tensors if self._outer else None)
        self.has_lazy_modules = self._released = False
        try:
            self.include({**workload.roots(), **plots.open_figures()})
        except BaseException:
            self.release()
            self._stand_ins.undo()
            raise
        self._bound = dict(workload.namespace)
        self._undo.insert(0, ("the namespace", saved_objects.save_names(workload.namespace)))

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._known or obj in self._containers

    def _walk(self, roots: Mapping[str, object]) -> Iterator[tuple[str, Any, bool, bool]]:
        """Each new object, with its path, whether a model or an optimizer owns it, and whether it is part of data."""
        pending = collections.deque([(roots, False)])

        def explore(path: str, container: object, items: Any) -> None:
            if self._outer is None or id(container) not in self._outer._known:
                others = self._containers.explore(items)
                pending.append(({f"{path}[{index}]": each for index, each in enumerate(others)}, True))

        while pending:
            roots, is_data = pending.popleft()
            for path, obj, owned in reach(roots, self._workload.names, skip=self.__contains__, on_data=explore):
                self._known[id(obj)] = obj
                yield path, obj, owned, is_data and not owned

    def include(self, roots: Mapping[str, object]) -> None:
        """Also cover these objects, as they are now: for a model that turns up by a way that no walk can see."""
        with _no_collections():
            found = list(self._walk(roots))
            for path, obj, _, _ in found:
                self._stand_ins.consider(path, obj, only_iterators=self._outer is not None)
            holders = (self._workload.namespace, *(obj for _, obj, _, _ in found))
            self._stand_ins.swap(each for part in (holders, self._containers.unsaved()) for each in part)
            arrays = []
            for path, obj, owned, is_data in found:
                if issubclass(type(obj), (torch.Tensor, np.ndarray)):
                    arrays.append((path, obj, owned, is_data))
                    self.has_lazy_modules |= torch.nn.parameter.is_lazy(obj)
                elif not is_frame(obj):
                    self._undo.extend((path, undo) for undo in saved_objects.undoers(obj))
                elif self._outer is None or obj not in self._outer:
                    self._frames.append(saved_objects.SavedFrame(obj))
                    self._data[False].append(self._frames[-1].restore)
            self._data[False] += [*self._containers.save(), *self.tensors.add(arrays)]

    def _restore_data(self, whole: bool) -> None:
        for restore in self._data[True]:
            restore()
        began = time.perf_counter()
        if whole or began >= self._next_recheck:
            unchanged, self._data[False] = self._data[False], []
            for restore in unchanged:
                self._data[restore()].append(restore)
            self._next_recheck = began + (time.perf_counter() - began) / _RECHECK_SHARE

    def rewind_iterators(self) -> bool:
        """Whether there are any."""
        iterators = [*self._stand_ins.iterators, *(self._outer._stand_ins.iterators if self._outer else ())]
        for iterator in iterators:
            iterator.rewind()
        return bool(iterators)

    def restore(self, *, whole: bool = False) -> None:
        """An interrupt waits until this is done: half a restore would be a damaged model."""
        if self._released:
            return
        with deferred(), _no_collections():
            self._flags.restore()
            self.rewind_iterators()
            for path, undo in self._undo:
                try:
                    undo()
                except (AttributeError, TypeError, ValueError, OSError):
                    self._failed.add(path)
            self.tensors.restore()
            self._restore_data(whole)
            for undo in self._process:
                undo()
            torch.clear_autocast_cache()

    def names(self) -> set[str]:
        return set(self._bound)

    def rebound_names(self) -> dict[str, object]:
        """The saved values of the names that have been bound to something else since."""
        now = self._workload.namespace
        return {name: value for name, value in self._bound.items() if name not in now or now[name] is not value}

    def release(self) -> None:
        """Free the copies. From here on, restoring does nothing."""
        self.tensors.release()
        for frame in self._frames:
            frame.release()
        self._released, self._containers, self._bound = True, SavedContainers(), {}
        self._undo, self._known, self._frames, self._data = [], {}, [], {True: [], False: []}

    def close(self) -> None:
        """Restore for the last time, and give every name its own object back."""
        with deferred():
            self.restore(whole=True)
            self.release()
            self._stand_ins.undo()

    def unrestored(self) -> list[str]:
        """The names of what has changed and could not be put back."""
        return sorted(self._failed | self.tensors.failed)
