"""From the event table to operators, kernels, layers and GPU time by phase."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbperf.trace import kernels, timeline
from nbperf.trace.events import EventTable, Kind, Rows, Span, look_up, uncovered
from nbperf.trace.summary import Kernel, Layer, Operator, Summary

NS = 1e-9
_BACKWARD_NODE = "autograd::engine::evaluate_function"
_MOST_LAYERS = 1500


@dataclass(frozen=True)
class LayerInfo:
    name: str
    type: str
    #: The index of the layer that called it, which comes earlier in the list, or -1.
    parent: int


def _sums(keys: NDArray[Any], weights: Any, size: int) -> NDArray[np.float64]:
    """Totals by key, leaving out the key -1."""
    totals: NDArray[np.float64] = np.bincount(keys + 1, weights, minlength=size + 1)[1:].astype(np.float64)
    return totals


class Analysis:
    """Covers the host's events inside the spans, and the GPU work that they launched."""

    def __init__(self, table: EventTable, spans: Sequence[Span], layers: Sequence[LayerInfo] = ()) -> None:
        self.table, self.spans, self.layer_list = table, spans, layers
        self.begin, self.end = spans[0].start, spans[-1].end
        self._span_starts = np.array([span.start for span in spans])
        host = table.only(Kind.OPERATOR, Kind.LAYER)
        self.host = host[self._inside(host["start"])]
        work = table.on_gpu()
        launched = table.launch_times(work)
        self.work, self.launched = work[self._inside(launched)], launched[self._inside(launched)]
        self._launcher = look_up(self.host["id"], self.work["operator"])
        self.parent, self.layer, self.backward = self._nest()

    def _inside(self, times: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (times >= self.begin) & (times <= self.end)

    def _named(self, rows: Rows, *parts: str) -> NDArray[np.bool_]:
        """Which rows have one of these parts in their name."""
        matches = np.array([any(part in name for part in parts) for name in self.table.names] or [False])
        found: NDArray[np.bool_] = matches[rows["name"]]
        return found

    def _nest(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
        """Each host event's enclosing event, its layer, and whether it is part of backward."""
        host, names = self.host, self.table.names
        own_layer = np.full(len(host), -1)
        is_layer = host["kind"] == Kind.LAYER
        own_layer[is_layer] = [int(names[name]) for name in host["name"][is_layer]]
        columns = (host["start"], host["start"] + host["duration"], host["lane"], host["sequence"], own_layer)
        events = zip(*(column.tolist() for column in (*columns, self._named(host, _BACKWARD_NODE))), strict=True)
        stacks: dict[int, list[tuple[float, int, int, bool]]] = {}
        layer_of_sequence: dict[int, int] = {}
        parents, layers, backwards = [], [], []
        for index, (start, end, lane, sequence, own, is_node) in enumerate(events):
            stack = stacks.get(lane) or stacks.setdefault(lane, [(np.inf, -1, -1, False)])
            while stack[-1][0] <= start:
                stack.pop()
            _, parent, layer, backward = stack[-1]
            if is_node and not backward:
                layer, backward = layer_of_sequence.get(sequence, -1), True
            elif own >= 0:
                layer = own
            elif sequence >= 0 and not backward:
                # Operators that make no autograd node show the next node's number, so the last one is right.
                layer_of_sequence[sequence] = layer
            stack.append((end, index, layer, backward))
            parents.append(parent)
            layers.append(layer)
            backwards.append(backward)
        return np.array(parents, dtype=np.int64), np.array(layers, dtype=np.int64), np.array(backwards, dtype=bool)

    @functools.cached_property
    def _own_ns(self) -> NDArray[np.float64]:
        calls = self.table.only(Kind.RUNTIME)
        waits = calls[self._named(calls, "Synchronize", "Memcpy")]
        waited = _sums(look_up(self.host["id"], waits["operator"]), waits["duration"], len(self.host))
        inner = _sums(self.parent, self.host["duration"], len(self.host))
        own: NDArray[np.float64] = (self.host["duration"] - inner - waited).clip(min=0)
        return own

    @functools.cached_property
    def _gpu_ns(self) -> NDArray[np.float64]:
        return _sums(self._launcher, self.work["duration"], len(self.host))

    def _allocated(self) -> NDArray[np.float64] | None:
        """Bytes allocated by each host event itself."""
        memory = self.table.only(Kind.MEMORY)
        if not len(memory):
            return None
        memory = memory[(memory["amount"] > 0) & self._inside(memory["start"])]
        ends = self.host["start"] + self.host["duration"]
        helpers = self._named(self.host, "aten::empty", "aten::resize_", "aten::new_empty") & (self.parent >= 0)
        owners = np.searchsorted(self.host["start"], memory["start"], side="right") - 1
        for position, (owner, time) in enumerate(zip(owners.tolist(), memory["start"].tolist(), strict=True)):
            while owner >= 0 and (ends[owner] < time or helpers[owner]):
                owner = self.parent[owner]
            owners[position] = owner
        return _sums(owners, memory["amount"], len(self.host))

    def layers_within(self, layer: int) -> set[int]:
        inside = {layer}
        for index, info in enumerate(self.layer_list):
            if info.parent in inside:
                inside.add(index)
        return inside

    def operators(self, layer: int | None = None) -> tuple[Operator, ...]:
        """All operators, or those of one layer, the costliest first."""
        host, size = self.host, len(self.table.names)
        chosen = (host["kind"] == Kind.OPERATOR) & ~self._named(host, _BACKWARD_NODE)
        if layer is not None:
            chosen &= np.isin(self.layer, list(self.layers_within(layer)))
        keys = np.where(chosen, host["name"], -1)
        # One overload of an operator often calls another of the same name.
        outer = np.where((self.parent >= 0) & (host["name"][self.parent] == host["name"]), -1, keys)
        calls, total = _sums(outer, None, size), _sums(outer, host["duration"], size)
        own, gpu = _sums(keys, self._own_ns, size), _sums(keys, self._gpu_ns, size)
        allocated = self._allocated()
        memory = None if allocated is None else _sums(keys, allocated, size)
        found = (
            Operator(
                self.table.names[name],
                int(calls[name]),
                self_s=float(own[name]) * NS,
                total_s=float(total[name]) * NS,
                gpu_s=float(gpu[name]) * NS,
                allocated=None if memory is None else int(memory[name]),
            )
            for name in np.flatnonzero(calls).tolist()
        )
        return tuple(sorted(found, key=lambda operator: (-operator.gpu_s, -operator.self_s)))

    def kernels(self) -> tuple[Kernel, ...]:
        rows, names = self.work[self.work["kind"] == Kind.KERNEL], self.table.names
        calls, total = _sums(rows["name"], None, len(names)), _sums(rows["name"], rows["duration"], len(names))
        return tuple(
            Kernel(names[name], int(calls[name]), float(total[name]) * NS, kernels.uses_tensor_cores(names[name]))
            for name in sorted(np.flatnonzero(calls).tolist(), key=lambda name: -total[name])
        )

    def layers(self) -> tuple[Layer, ...]:
        infos, size = self.layer_list, len(self.layer_list)
        cost = self._gpu_ns if len(self.work) else self._own_ns
        forward = _sums(np.where(self.backward, -1, self.layer), cost, size)
        backward = _sums(np.where(self.backward, self.layer, -1), cost, size)
        calls = _sums(np.where((self.host["kind"] == Kind.LAYER) & ~self.backward, self.layer, -1), None, size)
        children: dict[int, list[int]] = {}
        for index in reversed(range(size)):
            children.setdefault(infos[index].parent, []).append(index)
            if infos[index].parent >= 0:
                forward[infos[index].parent] += forward[index]
                backward[infos[index].parent] += backward[index]
        costs = np.sort(forward + backward)
        least = costs[-_MOST_LAYERS - 1] if size > _MOST_LAYERS else -1
        found, waiting = [], [(index, 0) for index in children.get(-1, [])]
        while waiting:
            index, depth = waiting.pop()
            if calls[index] and forward[index] + backward[index] > least:
                times = float(forward[index]) * NS, float(backward[index]) * NS
                found.append(Layer(infos[index].name, infos[index].type, depth, int(calls[index]), *times))
                waiting.extend((child, depth + 1) for child in children.get(index, []))
        return tuple(found)

    def _span_at(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        return (np.searchsorted(self._span_starts, times, side="right") - 1).clip(min=0)

    def gpu_phases(self) -> dict[str, float]:
        by_span = _sums(self._span_at(self.launched), uncovered(self.work), len(self.spans))
        phases: dict[str, float] = {}
        for index in np.flatnonzero(by_span).tolist():
            # What a read such as .item() launches is its copy to the host.
            phase = self.spans[index].phase.replace("gpu_wait", "transfer")
            phases[phase] = phases.get(phase, 0.0) + float(by_span[index]) * NS
        return phases

    def peak_memory(self, device: int, before: int) -> dict[str, int]:
        """The most bytes in use in each phase, given those in use when the recording began."""
        memory = self.table.only(Kind.MEMORY)
        memory = memory[memory["lane"] == device]
        levels = before + np.concatenate(([0], np.cumsum(memory["amount"])))
        peaks: dict[str, int] = {}
        for span in self.spans if len(memory) else ():
            first, last = np.searchsorted(memory["start"], (span.start, span.end))
            peaks[span.phase] = max(peaks.get(span.phase, 0), int(levels[first : last + 1].max()))
        return peaks

    def summary(self, memory_device: int = -1, memory_before: int = 0) -> Summary:
        flops = self.host["amount"]
        counted = np.zeros(len(flops), dtype=bool)  # A convolution or bmm may be carried out by further matmuls.
        ancestor = np.where(flops > 0, self.parent, -1)
        while (ancestor >= 0).any():
            counted |= (ancestor >= 0) & (flops[ancestor] > 0)
            ancestor = np.where(ancestor >= 0, self.parent[ancestor], -1)
        uploads = self.work[self._named(self.work, "HtoD")]
        is_layer = self.host["kind"] == Kind.LAYER
        outermost = self.host[~is_layer & ((self.parent < 0) | is_layer[self.parent])]
        lanes, labels = timeline.lanes(self.table.names, self.spans, outermost, self.work)
        return Summary(
            duration_s=(self.end - self.begin) * NS,
            operators=self.operators(),
            kernels=self.kernels(),
            layers=self.layers(),
            gpu_phases=self.gpu_phases(),
            flops=float(flops[~counted].sum()),
            upload_s=float(uploads["duration"].sum()) * NS,
            pageable_upload_s=float(uploads["duration"][self._named(uploads, "Pageable")].sum()) * NS,
            upload_bytes=int(uploads["amount"].sum()) if uploads["amount"].all() else None,
            peak_memory=self.peak_memory(memory_device, memory_before),
            lanes=lanes,
            labels=labels,
        )
