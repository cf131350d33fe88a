"""A module's graphs for each shape of input, within a bound on the memory that all graphs take."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter as clock
from typing import Any

import torch

from nbperf._compat import cuda
from nbperf.hardware import machine
from nbperf.speedups.calls import Call
from nbperf.speedups.graphs.module_audit import ModuleAudit
from nbperf.speedups.graphs.module_graph import Gradients, ModuleGraph, Slot
from nbperf.speedups.recipes import Recipe
from nbperf.tools.fast.shape_counts import ShapeCounts

#: So many calls of one module can be waiting for their backward pass. Further ones run as they are.
_MOST_SLOTS = 8
_MOST_GRAPHS = 512
#: Graphs take at most this share of a GPU's memory, leave this one free, and go when less than the last is.
_POOL_SHARE, _SPARE_SHARE, _SHORT_SHARE = 0.3, 0.3, 0.1


class GraphMemory:
    def __init__(self) -> None:
        self.bytes = 0

    def has_room(self, device: torch.device, needed: int, spare: int = 0) -> bool:
        """``spare`` is what a call that runs as written needs beside the graphs."""
        free, total = machine.gpu_room(device)
        left = free - self.bytes - needed
        return self.bytes + needed <= _POOL_SHARE * total and left >= max(spare, _SPARE_SHARE * total)

    def make_room(self, device: torch.device, needed: int) -> None:
        """While a graph is recorded, the allocator cannot give its cache back to get memory for it."""
        reserved, allocated = cuda.reserved_and_allocated(device.index)
        if machine.gpu_room(device)[0] - (reserved - allocated) < needed:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def counting(self, device: torch.device) -> Iterator[None]:
        """What the allocator takes during the block is a graph's."""
        reserved = cuda.reserved_and_allocated(device.index)[0]
        try:
            yield
        finally:
            self.bytes += max(0, cuda.reserved_and_allocated(device.index)[0] - reserved)

    def give_back(self, size: int) -> None:
        """So many bytes of a graph that has gone."""
        torch.cuda.empty_cache()
        self.bytes -= size

    def is_short(self, device: torch.device) -> bool:
        """To the allocator, what a graph needs only while it runs looks free."""
        free, total = machine.gpu_room(device)
        return free - self.bytes < _SHORT_SHARE * total


class Changed(Exception):
    """Recording a call has changed Python state, so that call cannot be made again. ``value`` is its result."""

    def __init__(self, what: str, value: Any) -> None:
        super().__init__(what)
        self.value = value


class GraphStore:
    """``slots`` are shared with the module's other kinds of call."""

    def __init__(self, slots: list[Slot], memory: GraphMemory) -> None:
        self._slots, self._memory = slots, memory
        self._graphs: dict[tuple[Hashable, Slot], ModuleGraph] = {}
        self._gradients: Gradients | None = None
        self.shape_counts = ShapeCounts()
        #: What the last recording has taken.
        self.recording_s = 0.0

    def __len__(self) -> int:
        return len(self._graphs)

    def forget_graphs(self) -> None:
        self._graphs.clear()
        if torch.backends.cudnn.benchmark:
            self.shape_counts = ShapeCounts()

    def clear(self) -> None:
        self._graphs, self._gradients = {}, None

    def _free_slot(self) -> Slot | None:
        return next((slot for slot in self._slots if slot.is_free), None)

    def free_graph(self, shape: Hashable) -> ModuleGraph | None:
        for slot in self._slots:
            if slot.is_free and (graph := self._graphs.get((shape, slot))):
                return graph
        return None

    def find(self, shape: Hashable) -> ModuleGraph | None:
        """For a live call, which is counted."""
        self.shape_counts.count(shape, has_graph=(graph := self.free_graph(shape)) is not None)
        return graph

    @property
    def can_record(self) -> bool:
        return len(self._graphs) < _MOST_GRAPHS and (self._free_slot() is not None or len(self._slots) < _MOST_SLOTS)

    def add(self, shape: Hashable, graph: ModuleGraph) -> None:
        self._graphs[shape, graph.slot] = graph

    def record(self, call: Call, audit: ModuleAudit, recipe: Recipe, wanted: Sequence[bool]) -> ModuleGraph:
        """Raises ``Changed``, or else has had no effect if it raises."""
        audited, began = audit.result, clock()
        assert audited is not None
        streams = audited.guard.streams()
        slot = self._free_slot() or Slot()
        place = self._slots.index(slot) if slot in self._slots else len(self._slots)
        del self._slots[place : place + 1]  # After a failure, its memory is of no more use.
        with self._memory.counting(audited.device):
            graph = ModuleGraph(call, audited, recipe, slot)
            if changed := audited.guard.change() or "a random generator" * (streams != audited.guard.streams()):
                raise Changed(changed, graph.use_once())
            audit.widen(call, graph.trace)
            self._gradients = self._gradients or Gradients(audited.weights)
            graph.finish(wanted, self._gradients)
        self._slots.insert(place, slot)
        self.recording_s = clock() - began
        return graph
