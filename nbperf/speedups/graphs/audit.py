"""Running a step for real while checking that a CUDA graph could do the same."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nbperf._compat import autograd, dispatch, dynamo, graphs
from nbperf.observe import reach, watch
from nbperf.observe.discovery import Discovery
from nbperf.observe.usercode import Place, frames, is_ours, is_user_file, locate, place_in
from nbperf.observe.workload import Workload
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Limits

_TORCH = os.path.dirname(torch.__file__) + os.sep
_READ_VALUES = {"_local_scalar_dense", "item", "equal", "is_nonzero", "allclose"}
_SHAPE_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount"}
_SHAPE_BY_VALUES |= {"_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned"}  # In a TransformerEncoder.
_MAY_WAIT = {*_READ_VALUES, *_SHAPE_BY_VALUES, "index", "_to_copy", "copy_"}
#: An activity that a watcher is to hear of, and its subject.
Event = tuple[str, Any]
#: Is told of each operator's name, tensors and result.
Listener = Callable[[str, Sequence[torch.Tensor], Any], None]
#: Comparing more than this before each replay would cost about what a graph saves.
_MOST_ITEMS, _MOST_HOST_BYTES = 200_000, 2**20


def limits() -> Limits:
    """Those of a graph's guard."""
    return Limits(_MOST_ITEMS, _MOST_HOST_BYTES, graphs.DEVICE)


def at(place: Place | None) -> str:
    return f" ({locate(*place)})" if place else ""


class _Events(watch.Observer):
    def __init__(self, on_backward: Callable[[Any, bool], None]) -> None:
        self.found: list[Event] = []
        self._on_backward = on_backward

    def enter(self, activity: str, subject: Any, detail: Any) -> None:
        if activity is watch.BACKWARD:
            roots = tuple(root for root in subject if isinstance(root, torch.Tensor))
            self._on_backward(roots, autograd.keeps_graph(detail))
            self.found.append((activity, tuple(root.detach() for root in roots)))

    def leave(self, activity: str, subject: Any, result: Any) -> None:
        if activity is watch.UPDATE and not (self.found and self.found[-1][1] is subject):
            self.found.append((activity, subject))


class _NoNames(Discovery):
    """Looking for a module's name would run methods of others, which would pass for a part of the audited call."""

    def model_of(self, module: nn.Module) -> tuple[nn.Module, bool]:
        return module, True


@contextlib.contextmanager
def noting_events(on_backward: Callable[[Any, bool], None] = lambda roots, keeps: None) -> Iterator[list[Event]]:
    """Gives the backward passes and the optimizer updates that run inside."""
    events = _Events(on_backward)
    with watch.Watcher(Workload(), events, discovery=_NoNames(Workload())):
        yield events.found


def _nodes(tensors: Iterable[torch.Tensor]) -> set[Any]:
    """The autograd nodes behind tensors, but for those of weights, which all graphs share."""
    found: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending += (before for before, _ in node.next_functions)
    return found


def _waits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> str:
    kinds = {tensor.device.type for tensor in tensors}
    if name == "_to_copy" and kwargs.get("device") is not None:
        kinds.add(torch.device(kwargs["device"]).type)
    if graphs.DEVICE not in kinds:
        return ""
    if name in _READ_VALUES:
        return "it reads a tensor's value on the host, as `.item()`, `print` or an `if` does"
    by_mask = name == "index" and any(tensor.dtype is torch.bool for tensor in tensors[1:])
    if name in _SHAPE_BY_VALUES or by_mask:
        return "a tensor's shape depends on its values"
    if name in ("_to_copy", "copy_") and len(kinds) > 1:
        return "it copies between the host and the GPU"
    return ""


def _place() -> Place | None:
    return place_in((frame, frame.f_lineno) for frame in frames(sys._getframe()))


def _in_library() -> bool:
    """Whether the code that called torch is not the user's."""
    files = (frame.f_code.co_filename for frame in frames(sys._getframe()))
    return not is_user_file(next((name for name in files if not (is_ours(name) or name.startswith(_TORCH))), ""))


class Audit:
    """One call. ``problem`` says why no graph can stand in for it."""

    def __init__(self, whole_step: bool = True, listeners: Sequence[Listener] = ()) -> None:
        self._whole_step, self._listeners = whole_step, listeners
        self.problem = ""
        #: The part of that which is a wait for the GPU, with its place.
        self.wait: tuple[str, Place | None] | None = None
        self.operators: list[str] = []
        #: The storages that its operators have changed in place.
        self.written: set[int] = set()
        #: A library's read of a value, which it may leave out while a graph is recorded, as transformers does.
        self.suspicion = ""
        self.events: list[Event] = []
        self.python = CallTrace()
        #: The memory that its operators were given.
        self.touched: set[int] = set()
        self._trace: list[tuple[object, Place | None]] = []
        self._spent: set[Any] = set()
        self._compiling = False

    def _operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        tensors: list[torch.Tensor] = []
        if not self._compiling and name != "detach":
            leaves = [*args, *kwargs.values()]
            for each in leaves:
                leaves += each if isinstance(each, (list, tuple)) else ()
            tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
            if name in _MAY_WAIT and (why := _waits(name, args, kwargs, tensors)):
                self._note_wait(why, name in _READ_VALUES and _in_library())
            plain = [each for each in tensors if each.layout == torch.strided and not each.is_nested]
            self.operators.append(name)
            if name[-1] == "_" or "out" in kwargs:
                written = autograd.tensors_in((args[:1] * name.endswith("_"), kwargs.get("out")))
                self.written.update(autograd.memory_of(each) for each in written if each.layout == torch.strided)
            self.touched.update(map(torch.Tensor.data_ptr, plain))
            if self._whole_step:
                # A number on the host goes into the kernel's arguments, whether it is a Python one or a tensor.
                numbers = [each for each in leaves if type(each) in reach.ATOMS]
                if "attention" not in name:  # Its random seed is such a tensor, but torch moves that into a graph.
                    numbers += (each.item() for each in plain if each.device.type != graphs.DEVICE and each.dim() == 0)
                self._trace.append(((name, repr(numbers)), _place()))
        result = run()
        for listener in () if self._compiling or name == "detach" else self._listeners:
            listener(name, tensors, result)
        return result

    def _note_wait(self, why: str, only_suspect: bool) -> None:
        place = _place()
        if only_suspect:
            self.suspicion = self.suspicion or why + at(place)
        else:
            self.problem, self.wait = self.problem or why + at(place), self.wait or (why, place)

    def _backward(self, roots: Any, keeps_graph: bool) -> None:
        if not keeps_graph:
            self._spent |= _nodes(roots)

    def _compile(self, begins: bool) -> None:
        self._compiling = begins
        self.python.listen(not begins)

    def run(self, call: Callable[[], Any]) -> Any:
        callbacks = dynamo.compile_callbacks(lambda *why: self._compile(True), lambda *why: self._compile(False))
        watching = dispatch.watching(self._operator)
        earlier = self.events
        with noting_events(self._backward) as self.events, callbacks, watching, self.python.active():
            result = call()
        self.events[:0] = earlier
        if self.python.effect and not self.problem:
            self.problem = f"it calls `{self.python.effect}`, which a replay would not{at(self.python.place)}"
        if self._whole_step:
            self._check_result(autograd.flatten(result)[0])
        self._spent.clear()
        return result

    def _check_result(self, leaves: list[Any]) -> None:
        for each in leaves:
            if not isinstance(each, torch.Tensor):
                self._trace.append((repr(each), None))
                if type(each) not in reach.ATOMS:
                    self.problem = self.problem or f"it returns a {type(each).__name__}, which cannot be copied"
            elif each.grad_fn is not None and self._spent.isdisjoint(_nodes([each])):
                why = (
                    "it returns a tensor that may still need a backward pass. Run that inside, detach it, or use "
                    "no_grad"
                )
                self.problem = self.problem or why

    def difference(self, earlier: Audit) -> str:
        for (own, place), (other, _) in itertools.zip_longest(self._trace, earlier._trace, fillvalue=(None, None)):
            if own != other:
                return f"its operators, or the numbers that they are given, differ from call to call{at(place)}"
        return ""
