"""Everything that a workload can change, saved before it runs and restored in place."""

from __future__ import annotations

import random
from collections.abc import Mapping

import numpy as np
import torch

from nbperf._compat import cuda
from nbperf._compat.flags import Flags
from nbperf.core import saved_objects
from nbperf.core.interrupts import deferred
from nbperf.core.reach import reach
from nbperf.core.saved_tensors import SavedTensors
from nbperf.core.workload import Workload


class Snapshot:
    """Raises ``NbperfError``, having changed nothing, where the copy fits nowhere."""

    def __init__(self, workload: Workload, rebinding: Mapping[str, object] | None = None) -> None:
        """``rebinding`` gives names of the namespace the values that they are to be saved with."""
        workload.namespace.update(rebinding or {})
        self._workload = workload
        self._bound = dict(workload.namespace)
        self._flags = Flags()
        generators = (random, np.random, torch.default_generator, *cuda.generators())
        self._generators = [saved_objects.save_generator(generator) for generator in generators]
        self._undo = [("the namespace", saved_objects.save_names(workload.namespace))]
        self._known: dict[int, object] = {id(workload.namespace): workload.namespace}
        self._fingerprints: list[tuple[str, object, object]] = []
        self._failed: set[str] = set()
        self.tensors = SavedTensors()
        self.has_lazy_modules = self._released = False
        self.include(workload.roots())

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._known

    def include(self, roots: Mapping[str, object]) -> None:
        """Also cover these objects, as they are now: for a model that turns up by a way that no walk can see."""
        arrays = []
        for path, obj, owned in reach(roots, self._workload.names, skip=self.__contains__):
            self._known[id(obj)] = obj
            if issubclass(type(obj), (torch.Tensor, np.ndarray)):
                arrays.append((path, obj, owned))
                self.has_lazy_modules |= torch.nn.parameter.is_lazy(obj)
            elif (mark := saved_objects.fingerprint(obj)) is not None:
                self._fingerprints.append((path, obj, mark))
            else:
                self._undo.extend((path, undo) for undo in saved_objects.undoers(obj))
        self.tensors.add(arrays)

    def restore(self) -> None:
        """An interrupt waits until this is done: half a restore would be a damaged model."""
        if self._released:
            return
        with deferred():
            self._flags.restore()
            for path, undo in self._undo:
                try:
                    undo()
                except (AttributeError, TypeError):
                    self._failed.add(path)
            self._failed |= self.tensors.restore()
            for undo in self._generators:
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
        self._released, self.tensors = True, SavedTensors()
        for held in (self._undo, self._known, self._bound, self._fingerprints):
            held.clear()

    def unrestored(self) -> list[str]:
        """The names of what has changed and could not be put back."""
        moved = [path for path, obj, mark in self._fingerprints if saved_objects.fingerprint(obj) != mark]
        return sorted({*self._failed, *moved, *self.tensors.changed_without_copy()})
