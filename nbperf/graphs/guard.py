"""The Python values that a step can read, and a quick check that none has changed.

A CUDA graph has them built in. The check runs before every replay, so it is a few comparisons of whole lists.
"""

from __future__ import annotations

import collections
import functools
import operator
import random
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import graphs, optim
from nbperf.core import reach, saved_objects
from nbperf.core.usercode import globals_in, is_user_class, is_user_file, names_in

#: Host arrays up to this size are compared by value. A step can use a larger one only through a copy to the GPU.
MOST_HOST_VALUES = 16_384
_CONTAINERS: dict[type, type] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), dict),
    **{kind: kind for kind in (list, set, collections.deque)},
}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_READS_RATE = {"param_groups", "get_last_lr"}
_address, _needs_grad = torch.Tensor.data_ptr, operator.attrgetter("requires_grad")


def _equal(now: object, then: object) -> bool:
    try:
        return now is then or bool(now == then)
    except (RuntimeError, ValueError, TypeError):  # One array has taken another's place.
        return False


def _host_values(array: Any) -> object:
    return array.tobytes() if isinstance(array, np.ndarray) else array.tolist()


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist() if generator.device.type != graphs.DEVICE else None
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in generator.get_state()]
    return object() if isinstance(generator, random.SystemRandom) else generator.getstate()


class Guard:
    """Follows names as the user's code spells them: of their own objects, only the attributes that it mentions."""

    def __init__(self, roots: Sequence[tuple[str, object]]) -> None:
        self._words = {"forward"}
        while True:
            known = len(self._words)
            self._walk(roots)
            if len(self._words) == known:
                break
        self._addresses = list(map(_address, self._tensors))
        self._need_grads = list(map(_needs_grad, self._tensors))
        self.weights = [tensor for tensor in self._tensors if tensor.requires_grad and tensor.is_leaf]
        self.device = self._tensors[0].device if self._tensors else None

    def _walk(self, roots: Sequence[tuple[str, object]]) -> None:
        self.modules: list[nn.Module] = []
        self._paths: dict[int, str] = {}
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        #: What cannot be compared as it is: a function that reads it, what that gave, and its names.
        self._reads: list[tuple[Callable[[], list[Any]], list[Any], list[str]]] = []
        self._streams: dict[str, Callable[[], object]] = {
            "Python's `random`": functools.partial(_state, random),
            "NumPy's random generator": functools.partial(_state, np.random),
            "torch's random generator on the CPU": functools.partial(_state, torch.default_generator),
        }
        self._groups: set[int] = set()
        self._queue = collections.deque(roots)
        self._kept = []
        while self._queue:
            path, obj = self._queue.popleft()
            if type(obj) not in reach.ATOMS and id(obj) not in self._paths:
                self._paths[id(obj)] = path
                self._kept.append(obj)
                self._visit(path, obj)

    def _read(self, read: Callable[[], list[Any]], names: list[str], follow: bool = True) -> None:
        if names:
            self._reads.append((read, read(), names))
            self._queue.extend(zip(names, self._reads[-1][1], strict=True) if follow else ())

    def _some(self, live: Mapping[Any, Any], keys: Iterable[Any], prefix: str) -> None:
        chosen = list(keys)
        self._read(lambda: list(map(live.get, chosen)), [f"{prefix}{key}" for key in chosen])

    def _whole(self, path: str, live: Any, is_namespace: bool = False) -> None:
        self._paths[id(live)] = path + "." * is_namespace
        self._live.append(live)
        self._copies.append(_CONTAINERS[type(live)](live))
        if len(live) <= reach.MOST_ITEMS or isinstance(next(iter(live)), torch.Tensor):
            items = live.items() if isinstance(live, dict) else enumerate(live)
            self._queue.extend(
                (self._item_path(live, key), value) for key, value in items if type(value) not in reach.ATOMS
            )

    def _item_path(self, live: Any, key: object) -> str:
        path = self._paths[id(live)]
        if path.endswith(("._modules", "._parameters", "._buffers")):
            return f"{path.rpartition('.')[0]}.{key}"
        return (
            f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]" if type(key) in reach.ATOMS else f"{path}[...]"
        )

    def _visit(self, path: str, obj: Any) -> None:
        kind = type(obj)
        if id(obj) in self._groups:
            followed = not self._words & _READS_RATE and not isinstance(obj.get("lr"), torch.Tensor)
            self._some(obj, (key for key in obj if key != "lr" or not followed), "the optimizer's ")
        elif kind in _CONTAINERS:
            self._whole(path, obj)
        elif issubclass(kind, (tuple, frozenset)):
            self._queue.extend((f"{path}[{index}]", each) for index, each in enumerate(obj))
        elif issubclass(kind, (torch.Tensor, np.ndarray)):
            self._visit_array(path, obj)
        elif issubclass(kind, _GENERATORS):
            self._streams[f"`{path}`"] = functools.partial(_state, obj)
        elif kind is types.FunctionType:
            self._visit_function(path, obj)
        elif kind is types.MethodType:
            self._queue.extend(((path, obj.__func__), (path.rpartition(".")[0] or "self", obj.__self__)))
        elif kind in (staticmethod, classmethod, property):
            self._queue.append((path, obj.fget if kind is property else obj.__func__))
        elif kind is functools.partial:
            self._queue.extend((path, part) for part in (obj.func, obj.args, obj.keywords))
        elif issubclass(kind, (type, types.ModuleType)):
            if is_user_class(obj) if issubclass(kind, type) else is_user_file(vars(obj).get("__file__") or "<frozen"):
                methods = (
                    name for name, each in vars(obj).items() if name[:2] == "__" and type(each) is types.FunctionType
                )
                self._some(vars(obj), {*(self._words & vars(obj).keys()), *methods} - {"__init__"}, f"{path}.")
                self._queue.extend((base.__name__, base) for base in getattr(obj, "__bases__", ()))
        elif saved_objects.fingerprint(obj) is not None:
            self._streams[f"`{path}`"] = functools.partial(saved_objects.fingerprint, obj)
        elif reach.is_open(obj) and not issubclass(kind, (DataLoader, Dataset)):
            self._visit_instance(path, obj)

    def _visit_array(self, path: str, array: Any) -> None:
        if isinstance(array, torch.Tensor):
            if nn.parameter.is_lazy(array) or array.layout != torch.strided or array.is_meta:
                return
            if array.device.type == graphs.DEVICE:
                self._tensors.append(array)
                return
        if (array.size if isinstance(array, np.ndarray) else array.numel()) <= MOST_HOST_VALUES:
            self._read(lambda: [_host_values(array)], [path], follow=False)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        self._queue.append((path, vars(function).get("__wrapped__")))
        if is_user_file(function.__code__.co_filename):
            names, cells = names_in(function.__code__), function.__closure__ or ()
            self._words |= names
            if "getattr" in names or "vars" in names:
                self._words.add("*")
            self._some(function.__globals__, sorted(globals_in(function.__code__) & function.__globals__.keys()), "")
            self._read(lambda: list(map(_cell_value, cells)), list(function.__code__.co_freevars))
            self._queue.extend((path, part) for part in (function.__defaults__, function.__kwdefaults__))
            self._some(vars(function), self._words & vars(function).keys(), f"{path}.")

    def _visit_instance(self, path: str, obj: Any) -> None:
        kind, own = type(obj), reach.attributes(obj)
        self._queue.append((kind.__name__, kind))
        if issubclass(kind, nn.Module):
            self.modules.append(obj)
        elif issubclass(kind, torch.optim.Optimizer):
            self._groups.update(map(id, obj.param_groups))
        if issubclass(kind, (dict, list)):
            base: Any = dict if issubclass(kind, dict) else list
            self._read(lambda: [base(obj)], [path])
        if slots := reach.slot_values(obj):
            self._read(lambda: list(reach.slot_values(obj).values()), [f"{path}.{slot.__name__}" for slot in slots])
        if own is None:
            return
        is_torchs = issubclass(kind, (nn.Module, torch.optim.Optimizer))
        if issubclass(kind, torch.amp.GradScaler):
            self._some(own, own.keys() - {optim.SCALER_SCRATCH}, f"{path}.")
        elif is_user_class(kind) and not is_torchs and "*" not in self._words:
            # One that is set later would hide the class's.
            self._some(own, (name for name in sorted(self._words) if name in own or hasattr(kind, name)), f"{path}.")
        else:
            self._whole(path, own, is_namespace=True)

    def holds(self) -> bool:
        try:
            return (
                self._live == self._copies
                and all(read() == values for read, values, _ in self._reads)
                and list(map(_address, self._tensors)) == self._addresses
                and list(map(_needs_grad, self._tensors)) == self._need_grads
            )
        except (RuntimeError, ValueError, TypeError):
            return False

    def change(self) -> str:
        """The name of something that has changed, or nothing."""
        if self.holds():
            return ""
        for read, values, names in self._reads:
            for name, now, then in zip(names, read(), values, strict=False):
                if not _equal(now, then):
                    return name if " " in name else f"`{name}`"
        for live, copy in zip(self._live, self._copies, strict=True):
            if not _equal(live, copy):
                keys = [*live, *copy] if isinstance(live, dict) else ()
                changed = (key for key in keys if (key in live) != (key in copy) or not _equal(live[key], copy[key]))
                return f"`{next((self._item_path(live, key) for key in changed), self._paths[id(live)])}`"
        states = zip(self._tensors, self._addresses, self._need_grads, strict=True)
        moved = (each for each, *then in states if [_address(each), each.requires_grad] != then)
        return next((f"`{self._paths[id(each)]}`" for each in moved), "a Python value")

    def streams(self) -> dict[str, object]:
        """Where each random generator and iterator stands. A replay would move none of them on."""
        return {name: position() for name, position in self._streams.items()}
