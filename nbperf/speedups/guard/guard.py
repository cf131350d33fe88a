"""Finding every Python value that some code reads, so that a stand-in for the code can tell when it is out of date.

A CUDA graph has those values built in, and a loader's lasting workers have copies of them. An object that is read
and cannot be checked makes the code unfit: the guard knows what is safe, and not what is dangerous.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import dis
import functools
import itertools
import math
import pickle
import random
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from nbperf._compat import autograd, loading, optim
from nbperf.observe import reach
from nbperf.observe.usercode import attributes_in, globals_in, is_user_class, is_user_file, names_in, nested_code
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.opaque import hides_state, why_opaque
from nbperf.speedups.guard.saved_array import SavedArray
from nbperf.speedups.guard.saved_values import SavedValues, is_plain

_CONTAINERS = (
    dict,
    collections.OrderedDict,
    collections.defaultdict,
    collections.Counter,
    list,
    set,
    collections.deque,
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL_GENERATORS = {
    "Python's `random`": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's random generator": np.random.mtrand._rand,
    "torch's random generator on the CPU": torch.default_generator,
}
#: Code that uses one of these can read an attribute by a computed name.
_ANY_ATTRIBUTE = {"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "AttributeError"}
_READS_RATE = {"param_groups", "get_last_lr"}


@dataclasses.dataclass(frozen=True)
class Limits:
    """How much is worth comparing each time. A tensor on ``device`` is read where it is, so its values are free."""

    items: int
    host_bytes: int
    device: str = ""
    #: Arrays above this size are not compared, but listed in ``Guard.large``.
    large_bytes: float = math.inf
    #: Whether the code may step an optimizer, and so read all its settings and its state.
    updates: bool = True


def _comparable(value: object) -> object:
    return value if is_plain(value) else id(value)


def _cell_value(cell: types.CellType) -> object:
    return _comparable(cell.cell_contents if cell != types.CellType() else None)


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return object() if isinstance(generator, random.SystemRandom) else generator.getstate()


def _classes(objects: list[object]) -> list[type]:
    return list(map(type, objects))


def _gaining_none(tables: list[dict[str, Any]], names: set[str]) -> Callable[[], bool]:
    """A check that none of these dicts has gained one of these keys."""
    sizes, counts = list(map(len, tables)), [len(each.keys() & names) for each in tables]

    def holds() -> bool:
        if (now := list(map(len, tables))) != sizes and counts == [len(each.keys() & names) for each in tables]:
            sizes[:] = now
        return now == sizes

    return holds


def _keys(tables: list[Iterable[object]]) -> list[object]:
    return list(map(hash, itertools.chain.from_iterable(tables)))


def _count_public(names: Mapping[str, object]) -> int:
    return sum(name[:2] != "__" for name in names)


def _package(obj: Any) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def _item_name(path: str, key: object) -> str:
    """``path`` ends in a dot for an object's attributes."""
    if key is None:
        return path.rstrip(".")
    if path.endswith(("._modules", "._parameters", "._buffers")):
        return f"{path.rpartition('.')[0]}.{key}"
    return f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]" if is_plain(key) else f"{path}[...]"


class Guard:
    """Follows names as the code spells them, from ``roots``.

    With a ``trace`` of one call, the code is the lines that ran, in libraries too. Without, it is all of the user's
    code in reach, and a library's object is taken to read all its attributes.
    """

    def __init__(self, roots: Sequence[tuple[str, object]], limits: Limits, trace: CallTrace | None = None) -> None:
        self._limits, self._trace = limits, trace
        self._exact = trace is not None and not trace.compiled
        self._words, self._users_words = {"forward"}, set[str]()
        for code, words in ((code, trace.names(code)) for code in trace.lines) if trace else ():
            self._words |= words
            self._users_words |= words if is_user_file(code.co_filename) else set()
        known = 0
        while known != len(self._words):
            known = len(self._words)
            self._walk(roots)
        self.weights = [tensor for tensor in self._saved.tensors if tensor.requires_grad and tensor.is_leaf]
        #: With the frozen ones, whose gradients can still be there, to be read or cleared.
        self.all_weights = [*self.weights, *filter(_is_frozen, self._saved.tensors)]
        self.tensors = self._saved.tensors
        self.device = self._saved.tensors[0].device if self._saved.tensors else None

    def holds(self) -> bool:
        return self._saved.hold()

    def change(self) -> str:
        """The name of something that has changed, or nothing."""
        name = self._saved.first_change()
        return name if not name or re.search(r"^(a|the) ", name) else f"`{name}`"

    def as_it_was(self) -> contextlib.AbstractContextManager[None]:
        return self._saved.put_back()

    def restore(self) -> None:
        """Give attributes, globals and containers their values back for good."""
        self._saved.restore()

    def knows(self, obj: object) -> bool:
        """Whether the guard has reached this very object."""
        return id(obj) in self._seen

    def read(self) -> Iterator[tuple[str, Any]]:
        """Each object that the code mentions, by its name."""
        return ((path, obj) for obj, read, path in self._seen.values() if read)

    def imports(self) -> Iterator[str]:
        """The modules that the user's functions import as they run."""
        steps = (step for code in self.codes for inner in nested_code(code) for step in dis.get_instructions(inner))
        return (step.argval for step in steps if step.opname == "IMPORT_NAME")

    def streams(self) -> dict[str, object]:
        """Where each random generator on the host stands."""
        return {
            name: _state(each)
            for name, each in {**_GLOBAL_GENERATORS, **self.own_generators}.items()
            if not (isinstance(each, torch.Generator) and each.device.type == self._limits.device)
        }

    # The walk. `read` says that the code mentions a value. Others are followed only as far as torch could use them.

    def _walk(self, roots: Sequence[tuple[str, object]]) -> None:
        self.modules: list[nn.Module] = []
        #: The random generators that the code has for itself, by name.
        self.own_generators: dict[str, Any] = {}
        self.iterators: list[str] = []
        #: The user's code, with its globals.
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        self.large: list[tuple[str, Any]] = []
        #: Something that the code reads, and whose changes cannot be seen.
        self.blind_spot = ""
        self._saved, self._items, self.copied_bytes = SavedValues(), 0, 0
        self._seen: dict[int, tuple[object, bool, str]] = {}
        self._watched_items: set[tuple[int, object]] = set()
        self._groups: set[int] = set()
        self._instances: list[object] = []
        self._instance_dicts: list[dict[str, Any]] = []
        self._ordered: list[Iterable[object]] = []
        self._queue = collections.deque((path, obj, True) for path, obj in roots)
        if self._trace is not None:
            self._visit_trace(self._trace)
        if self._limits.device:
            self._queue.extend(("a global hook", each, True) for each in autograd.global_module_hooks())
            self._saved.add_read(optim.global_hooks, "a global hook")
        self._drain()
        # Those that were reached by a way that no name shows.
        for subject in list(self._trace.subjects.values()) if self._trace else ():
            self._queue.append(((subject if isinstance(subject, type) else type(subject)).__name__, subject, True))
        self._drain()
        self._saved.add_read(functools.partial(_classes, self._instances), "the class of an object")
        if self._instance_dicts:
            self._saved.add_check(_gaining_none(self._instance_dicts, self._words), "the set of an object's attributes")
        self._saved.add_read(functools.partial(_keys, self._ordered), "the order of a dict or of some layers")
        self._saved.add_read(torch.get_default_dtype, "the default dtype")

    def _visit_trace(self, trace: CallTrace) -> None:
        for code, (names, _) in trace.lines.items():
            words = trace.names(code)
            self._visit_code(code, names, words, trace.names(code, only_globals=True))
            for module in trace.imports(code):
                self._visit_module(module.__name__, module, words, by_name=True)

    def _drain(self) -> None:
        while self._queue:
            path, obj, read = self._queue.popleft()
            before = self._seen.get(id(obj))
            if not is_plain(obj) and (before is None or read > before[1]):
                self._seen[id(obj)] = obj, read, path
                self._visit(path, obj, read, again=before is not None)

    def _cannot_check(self, path: str, why: str, read: bool) -> None:
        if read and not self.blind_spot:
            self.blind_spot = f"`{path}`, {why}"

    def _some(self, holder: Mapping[Any, Any], keys: Iterable[Any], prefix: str) -> None:
        for key in sorted(keys):
            if (id(holder), key) not in self._watched_items or type(holder) is not dict:
                self._watched_items.add((id(holder), key))
                self._queue.append((f"{prefix}{key}", self._saved.add_item(holder, key, f"{prefix}{key}"), True))

    def _whole(self, path: str, live: Any, is_read: Callable[[Any], bool], again: bool) -> None:
        if self._items + len(live) > self._limits.items:
            self._saved.add_read(live.__len__, path)
            return self._cannot_check(path, "which has too many items to check", is_read(None))
        if not again:
            self._items += len(live)
            self._saved.add_container(live, functools.partial(_item_name, path))
            is_table = isinstance(live, dict) and not path.endswith((".", "._parameters", "._buffers"))
            self._ordered += [live] * bool(is_table and len(live) > 1 and self._limits.device)
        for key, value in list(live.items() if isinstance(live, dict) else enumerate(live)):
            if not is_plain(value):
                self._queue.append((_item_name(path, key), value, is_read(key)))
        return None

    def _visit(self, path: str, obj: Any, read: bool, again: bool) -> None:
        kind: type = type(obj)
        if id(obj) in self._groups and not self._limits.updates:
            self._some(obj, obj.keys() & {"params", *self._words}, "the optimizer's ")
        elif id(obj) in self._groups:
            followed = not self._users_words & _READS_RATE and not isinstance(obj.get("lr"), torch.Tensor)
            self._some(obj, (key for key in obj if key != "lr" or not followed), "the optimizer's ")
        elif kind in _CONTAINERS:
            self._whole(path, obj, lambda key: read, again)
        elif issubclass(kind, (tuple, frozenset)):
            self._queue.extend((f"{path}[{index}]", each, read) for index, each in enumerate(obj))
        elif issubclass(kind, (torch.Tensor, np.ndarray, bytearray)):
            self._visit_array(path, np.frombuffer(obj, np.uint8) if kind is bytearray else obj, read, again)
        elif issubclass(kind, _GENERATORS):
            if read and not any(obj is each for each in _GLOBAL_GENERATORS.values()):
                self.own_generators[f"`{path}`"] = obj
        elif kind is types.FunctionType:
            self._visit_function(path, obj)
        elif issubclass(kind, (type, types.ModuleType)):
            self._visit_class(path, obj, read) if issubclass(kind, type) else self._visit_module(path, obj, self._words)
        elif (parts := reach.callable_parts(path, obj)) is not None:
            self._queue.extend((re.sub(r"(\.\w+)?\.__self__$", "", name), part, read) for name, part in parts)
            self._visit_cached(path, obj)
        elif issubclass(kind, weakref.ref):
            self._queue.append((path, obj(), read))
        elif kind is contextvars.ContextVar:
            if read:
                self._saved.add_read(lambda: _comparable(obj.get(None)), path)
                self._queue.append((path, obj.get(None), read))
        elif not issubclass(kind, (*reach.VALUES, dataclasses.Field)):
            self._visit_instance(path, obj, read, again)

    def _visit_cached(self, path: str, function: Any) -> None:
        """What a graph has from an ``lru_cache`` has to stay there. A library's cache counts if it holds tensors."""
        held = reach.cached_values(function) if self._limits.device else []
        tensors = autograd.tensors_in([each for each in held if issubclass(type(each), (torch.Tensor, tuple, list))])
        if not (held and (tensors or reach.is_user_function(function.__wrapped__)) and function.cache_info().hits):
            return

        def holds() -> bool:
            now = reach.cached_values(function)
            if kept := set(map(id, now)).issuperset(map(id, held)):
                held[:] = now  # A graph for another shape may be about to use a new one.
            return kept

        self._saved.add_check(holds, path)
        self._queue.extend((path, each, True) for each in tensors if each.device.type == self._limits.device)

    def _visit_array(self, path: str, array: Any, read: bool, again: bool) -> None:
        if isinstance(array, torch.Tensor):
            if nn.parameter.is_lazy(array) or array.is_meta:
                return None
            if array.layout != torch.strided or autograd.is_wrapper_subclass(array):
                return self._saved.add_read(lambda: autograd.version(array) * array.is_sparse, path)
            self._queue.extend((f"a hook of {path}", hooks, True) for hooks in autograd.tensor_hooks(array))
            if vars(array) or self._users_words & _ANY_ATTRIBUTE:
                self._whole(f"{path}.", vars(array), lambda name: name in self._words, again)
            if array.device.type == self._limits.device:
                return None if again else self._saved.add_tensor(array, path)
        elif array.dtype.hasobject:
            self._queue.append((path, tuple(array.ravel()), read))  # It also keeps their addresses from being reused.
        if isinstance(array, np.ma.MaskedArray):
            self._some(vars(array), ["_mask", "_fill_value"], f"{path}.")
        if self.copied_bytes + array.nbytes > self._limits.host_bytes:
            return self._cannot_check(path, "which is too large to check", read)
        if array.nbytes > self._limits.large_bytes and not getattr(array.dtype, "hasobject", False):
            self.copied_bytes += array.nbytes * read
            self.large += [(path, array)] * read
        elif read or isinstance(array, torch.Tensor):
            self.copied_bytes += array.nbytes
            self._saved.add_check(SavedArray(array).holds, path)
        return None

    def _visit_frame(self, path: str, frame: Any, read: bool) -> None:
        parts = list(loading.frame_parts(frame))
        self._saved.add_check(lambda: list(map(id, loading.frame_parts(frame))) == list(map(id, parts)), path)
        for part in parts:
            if _package(type(part)) not in ("pyarrow", "pandas"):  # Its arrays and an index never change.
                is_read = read and (type(part) is not dict or "attrs" in self._words)
                self._queue.append((path, part.T if isinstance(part, np.ndarray) else part, is_read))

    def _visit_code(self, code: types.CodeType, names: dict[str, Any], words: set[str], own: set[str]) -> None:
        """``own`` are those of the words that are globals."""
        self._words |= words
        if is_user_file(code.co_filename):
            self._users_words |= words
            self.codes[code] = names
        elif str(names.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            own = own & {"environ"}  # As `os.getenv` reads it.
        self._some(names, own, "")
        for name in own:
            if issubclass(type(names.get(name)), types.ModuleType):
                only_its_name = name in vars(names[name]) and name not in attributes_in(code)  # As in `time.sleep`.
                self._visit_module(name, names[name], words - {name} if only_its_name else words, by_name=True)

    def _visit_settings(self, path: str, names: Mapping[str, Any]) -> None:
        """Where the user's code computes a name, it may read any setting of their class or module, or look for one."""
        if self._users_words & _ANY_ATTRIBUTE:
            self._some(names, [name for name, each in names.items() if name[0] != "_" and is_plain(each)], f"{path}.")
            self._saved.add_read(functools.partial(_count_public, names), path)

    def _visit_module(self, path: str, module: Any, words: set[str], by_name: bool = False, depth: int = 0) -> None:
        """A module that a function names is read by that function's words, and one that is passed around by all."""
        self._seen[id(module)] = module, True, path
        own = vars(module)
        keys = own.keys() & (words if by_name or reach.is_user_module(module) else self._users_words)
        self._some(own, keys, f"{path}.")
        if reach.is_user_module(module):
            self._visit_settings(path, own)
        for key in keys if depth < 3 else ():
            if issubclass(type(own[key]), types.ModuleType) and own[key] is not module:
                self._visit_module(f"{path}.{key}", own[key], words, by_name, depth + 1)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code, is_users = function.__code__, is_user_file(function.__code__.co_filename)
        self._queue.append((path, vars(function).get("__wrapped__"), True))
        ran = self._trace is not None and code in self._trace.lines
        if is_users and not self._exact:
            self._visit_code(code, function.__globals__, names_in(code), globals_in(code))
        elif not ran:
            return
        cells = function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._saved.add_read(functools.partial(_cell_value, cell), name)
            if cell != types.CellType():
                self._queue.append((name, cell.cell_contents, not self._exact or name in self._words))
        if is_users:  # %autoreload replaces a function's code.
            self._saved.add_read(lambda: (id(function.__code__), id(function.__defaults__)), path)
        self._queue.extend((path, part, True) for part in (function.__defaults__, function.__kwdefaults__))
        self._some(vars(function), self._words & vars(function).keys(), f"{path}.")

    def _visit_class(self, path: str, kind: type, read: bool) -> None:
        package = _package(kind)
        if package == "torch":
            self._some(vars(kind), {"forward"} & vars(kind).keys(), f"{path}.")
            self._watch_operators(vars(kind).get("forward"))
        elif package in sys.stdlib_module_names and not is_user_class(kind):
            return
        elif hides_state(kind):
            self._cannot_check(path, f"a class of {package}'s native code", read)
        else:
            # One that is set later would hide a base class's.
            inherited = {name for base in kind.__mro__ for name in self._words & vars(base).keys()}
            special = {name for name, each in vars(kind).items() if name[:2] == "__" and callable(each)}
            own = inherited | special if is_user_class(kind) else inherited & vars(kind).keys()
            self._some(self._saved.attributes_of(kind), own - {"__init__", "__dict__", "__class__"}, f"{path}.")
            if is_user_class(kind):
                self._visit_settings(path, vars(kind))
        self._queue.extend((base.__name__, base, False) for base in kind.__bases__)

    def _watch_operators(self, forward: object) -> None:
        """The functions that one of torch's layers calls, such as ``F.relu``, may be replaced."""
        if isinstance(forward, types.FunctionType):
            for name, module in (("torch", torch), ("F", nn.functional)):
                for key in vars(module).keys() & forward.__code__.co_names:
                    self._saved.add_item(vars(module), key, f"{name}.{key}")

    def _has_not_run(self, module: nn.Module) -> bool:
        """Whether a module's own ``forward`` would have shown in the trace, and none of its methods does."""
        traceable = _package(type(module).forward) != "torch" and next(module.parameters(), None) is None
        return self._exact and traceable and self._trace is not None and id(module) not in self._trace.subjects

    def _visit_instance(self, path: str, obj: Any, read: bool, again: bool) -> None:
        kind, own = type(obj), reach.attributes(obj)
        is_torchs = issubclass(kind, (nn.Module, torch.optim.Optimizer))
        if not (read or is_torchs or _package(kind) == "torch" or (not self._exact and reach.is_open(obj))):
            return None
        if (reach.is_frame(obj) or loading.is_pandas_array(obj)) and not self._limits.device:
            return self._visit_frame(path, obj, read)
        if _package(kind) == "pandas":  # Such as what `groupby` gives.
            self._queue.extend((path, each, read) for each in (own or {}).values() if reach.is_frame(each))
        if reason := why_opaque(obj):
            self.iterators += [f"`{path}`"] * (read and hasattr(kind, "__next__"))
            return self._cannot_check(path, reason, read)
        if not reach.is_open(obj) and (self._trace is None or _package(kind) in ("torch", "nbperf", "typing")):
            return self._queue.append((path, (own or {}).get("__wrapped__"), read))
        self._queue.append((kind.__name__, kind, False))
        self._instances.append(obj)
        if issubclass(kind, nn.Module) and not again:
            self.modules.append(obj)
        elif issubclass(kind, torch.optim.Optimizer):
            self._groups.update(map(id, obj.param_groups))
        if issubclass(kind, (dict, list, set)):
            copy = functools.partial(_items_of, obj)
            self._saved.add_read(lambda: list(map(_comparable, copy())), path)
            self._queue.append((path, copy(), read))
        for slot, value in reach.slot_values(obj).items():
            self._saved.add_read(functools.partial(_slot_value, obj, slot), f"{path}.{slot.__name__}")
            self._queue.append((f"{path}.{slot.__name__}", value, slot.__name__ in self._words))
        bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "typing") and base is not Dataset]
        users_own, by_any_name = all(map(is_user_class, bases)), bool(self._users_words & _ANY_ATTRIBUTE)
        if own is None:
            return None
        if issubclass(kind, torch.optim.Optimizer) and not (self._limits.updates or by_any_name):
            return self._some(own, own.keys() & {"param_groups", *self._words}, f"{path}.")
        if issubclass(kind, torch.amp.GradScaler):  # Its notes on a step are a new dict after each.
            self._saved.add_read(functools.partial(optim.scaler_stages, obj), f"the state of {path}")
            return self._some(own, own.keys() - {optim.SCALER_SCRATCH}, f"{path}.")
        if issubclass(kind, nn.Module) and not by_any_name and self._has_not_run(obj):
            users_own = True  # Such as a metric, which the loop updates between the calls.
        if users_own and not by_any_name:
            self._instance_dicts += [own] * (self._trace is None)  # Its code may read one that is yet to be set.
            return self._some(own, (name for name in self._words if name in own or hasattr(kind, name)), f"{path}.")
        all_read = read and ((by_any_name and not is_torchs) or (self._trace is None and not users_own))
        return self._whole(f"{path}.", own, lambda name: all_read or name in self._words, again)


def _is_frozen(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and (isinstance(tensor, nn.Parameter) or tensor.grad is not None)


def _items_of(container: Any) -> list[Any]:
    return [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)


def _slot_value(obj: object, slot: types.MemberDescriptorType) -> object:
    return _comparable(reach.slot_values(obj).get(slot))
