"""Walking from the names that a workload mentions to every object that it may change."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import io
import itertools
import logging
import pathlib
import random
import re
import socket
import struct
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import autograd
from nbperf.observe.usercode import is_user_class, is_user_file, names_in, variables_of

#: A container is data if it has more items than this, or the containers around it together have. Its items get
#: no names, and are not visited. Models and optimizers are always walked whole.
MOST_ITEMS = 2000
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range, torch.dtype, torch.device, torch.Size})
#: Classes whose instances never change.
VALUES = (pathlib.PurePath, enum.Enum, re.Pattern)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_LEAVES = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
# Rolling these back would put them at odds with a screen, a server or a cache that cannot be rolled back.
_OUTSIDE = re.compile(
    r"(IPython|ipykernel|ipywidgets|traitlets|zmq|tqdm|rich|pandas|wandb|mlflow|tensorboardX?|fsspec|nbperf"
    r"|comet_ml|neptune|clearml|aim|requests|urllib3|httpx|google\.colab|_pytest|sympy|triton"
    r"|matplotlib\.(backend\w*|cbook|font_manager)"
    r"|torch\.(_dynamo|_inductor|_ops|utils\.tensorboard|fx\.graph|fx\.node|profiler)"
    r"|threading|_thread|logging|asyncio|concurrent|multiprocessing(?!\.sharedctypes)|subprocess|selectors|ssl|http"
    r"|_?weakref\w*|_?frozen_importlib\w*|importlib|inspect|dataclasses|functools|os|ctypes|unittest)\."
)
_LIVE = (threading.Thread, socket.socket, logging.Handler, autograd.LoaderIterator)
_POINTER = struct.calcsize("P")
#: Receives a container that is data, with its path and its items.
OnData = Callable[[str, Any, Any], None]


def attributes(obj: object) -> dict[str, Any] | None:
    """An instance's own ``__dict__``, past any ``__getattr__`` or proxy."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


@functools.lru_cache(maxsize=1024)
def slots(kind: type) -> tuple[types.MemberDescriptorType, ...]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(slot for base in bases for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType))


def slot_values(obj: object) -> dict[types.MemberDescriptorType, Any]:
    values = {}
    kind: type = type(obj)
    for slot in slots(kind):
        try:
            values[slot] = slot.__get__(obj)
        except AttributeError:
            continue
    return values


@functools.lru_cache(maxsize=1024)
def has_native_state(kind: type) -> bool:
    """Whether an instance holds more than attributes, as a list or an extension's object does."""
    pointers = len(slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers


@functools.lru_cache(maxsize=1024)
def is_open_class(kind: type) -> bool:
    if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace)):
        return True
    if issubclass(kind, (type, types.ModuleType, *_LIVE, *VALUES)) or kind.__module__ in ("builtins", "_io", "typing"):
        return False
    # By its bases too: Colab's shell, for one, is a subclass of IPython's from another package.
    return not any(_OUTSIDE.match(f"{base.__module__}.") for base in kind.__mro__)


def is_open(obj: object) -> bool:
    """Whether an instance's attributes are plain state, which can be read and put back."""
    kind: type = type(obj)
    return is_open_class(kind)


def is_user_module(obj: object) -> bool:
    return issubclass(type(obj), types.ModuleType) and is_user_file(vars(obj).get("__file__") or "<frozen")


def is_user_function(obj: object) -> TypeGuard[types.FunctionType]:
    return type(obj) is types.FunctionType and is_user_file(obj.__code__.co_filename)


def is_frame(obj: object) -> bool:
    """Whether it is a data frame or a series of pandas."""
    return issubclass(type(obj), getattr(sys.modules.get("pandas.core.generic"), "NDFrame", ()))


def _items(obj: Any) -> Any:
    kind = type(obj)
    if issubclass(kind, np.ndarray):
        return obj.ravel() if obj.dtype == object else ()
    if is_frame(obj):  # Its cells may hold lists and other objects.
        columns = [column for _, column in obj.items()] if obj.ndim == 2 else [obj]
        return list(itertools.chain.from_iterable(each.tolist() for each in columns if each.dtype == object))
    return dict.values(obj) if issubclass(kind, dict) else obj if issubclass(kind, _SEQUENCES) else ()


def _named_items(path: str, obj: Any) -> Iterator[tuple[str, object]]:
    values = list(_items(obj))
    for key, value in zip(list(dict.keys(obj)) if isinstance(obj, dict) else range(len(values)), values, strict=False):
        if type(value) not in ATOMS:
            yield f"{path}[{key!r}]" if isinstance(key, (str, int)) else f"{path}[...]", value


def _iterator_parts(obj: Any) -> Iterable[object]:
    """What an iterator draws from."""
    if issubclass(type(obj), autograd.LoaderIterator):
        return autograd.loader_parts(obj)
    if type(obj) is not types.GeneratorType:
        return gc.get_referents(obj)
    if obj.gi_frame is None:
        return ()
    names = names_in(obj.gi_code) if is_user_file(obj.gi_code.co_filename) else ()
    return [*variables_of(obj.gi_frame).values(), *map(obj.gi_frame.f_globals.get, names)]


def _function_parts(path: str, function: types.FunctionType) -> Iterator[tuple[str, object]]:
    if "__wrapped__" in vars(function):
        yield path, vars(function)["__wrapped__"]
    if not is_user_file(function.__code__.co_filename):
        return
    yield from (
        (name, function.__globals__[name]) for name in sorted(names_in(function.__code__) & function.__globals__.keys())
    )
    yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((path, part) for part in (function.__defaults__, function.__kwdefaults__, vars(function)))


def callable_parts(path: str, obj: Any) -> list[tuple[str, object]] | None:
    """What a method, a property, a partial or a cached function leads to. ``None`` for any other object."""
    kind = type(obj)
    if kind in (types.MethodType, types.BuiltinMethodType):
        owner = None if isinstance(obj.__self__, types.ModuleType) else obj.__self__
        return [(f"{path}.__self__", owner), (path, getattr(obj, "__func__", None))]
    if issubclass(kind, (staticmethod, classmethod, property)):
        return [(path, obj.fget if isinstance(obj, property) else obj.__func__)]
    if issubclass(kind, functools.partial):
        return [(path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords)]
    return [(path, obj.__wrapped__)] if kind.__name__ == "_lru_cache_wrapper" else None


def cached_values(obj: object) -> list[object]:
    """The keys and results of an ``lru_cache``, among the other things that it holds. Nothing for any other object."""
    parts = gc.get_referents(obj) if type(obj).__name__ == "_lru_cache_wrapper" else []
    return [*parts, *(value for part in parts if type(part) is dict for value in part.values())]


def _parts(path: str, obj: Any, mentioned: set[str]) -> Iterator[tuple[str, object]]:
    kind: Any = type(obj)
    if kind is types.FunctionType:
        yield from _function_parts(path, obj)
    elif kind is types.CellType:
        if obj != types.CellType():
            yield path, obj.cell_contents
    elif (inside := callable_parts(path, obj)) is not None:
        yield from inside
    elif issubclass(kind, types.ModuleType):
        if is_user_module(obj):
            yield from ((f"{path}.{name}", vars(obj)[name]) for name in sorted(mentioned & vars(obj).keys()))
    elif issubclass(kind, type):
        if is_user_class(obj):
            yield from ((f"{path}.{name}", value) for name, value in vars(obj).items() if name[:4] != "__an")
            yield from ((base.__name__, base) for base in obj.__bases__)
    elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase) and (has_native_state(kind) or not is_open(obj)):
        yield from ((f"what {path} draws from", part) for part in _iterator_parts(obj))
    elif not issubclass(kind, (torch.Tensor, *_LEAVES)) and is_open(obj):
        yield kind.__name__, kind
        if issubclass(kind, torch.nn.Module):
            # A TorchScript module keeps these in C++, behind objects that only have `items`.
            for table in ("_modules", *("_parameters", "_buffers") * issubclass(kind, torch.jit.ScriptModule)):
                yield from ((f"{path}.{name}", part) for name, part in vars(obj).get(table, {}).items())
        own = list((attributes(obj) or {}).items())
        yield from ((f"{path}.{name}", value) for name, value in own if type(value) not in ATOMS)
        yield from ((f"{path}.{slot.__name__}", value) for slot, value in slot_values(obj).items())


def reach(
    roots: Mapping[str, object],
    mentioned: Iterable[str] = (),
    *,
    skip: Callable[[object], bool] = lambda obj: False,
    descend: Callable[[object], bool] = lambda obj: True,
    on_data: OnData = lambda path, container, items: None,
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each reachable object once, with its shortest path and whether a model or optimizer owns it.

    The walk goes through containers, attributes, closures and the globals that the user's functions name.
    It runs none of the user's code.
    """
    names = set(mentioned)
    queue = collections.deque((path, obj, False, 1) for path, obj in roots.items())
    seen: dict[int, object] = {}
    while queue:
        path, obj, owned, siblings = queue.popleft()
        if type(obj) in ATOMS or id(obj) in seen or skip(obj):
            continue
        seen[id(obj)] = obj
        if issubclass(type(obj), (torch.nn.Module, torch.optim.Optimizer)):
            owned = True
        elif issubclass(type(obj), (Dataset, DataLoader, type, types.FunctionType)):
            owned, siblings = False, 1
        yield path, obj, owned
        if not descend(obj):
            continue
        if count := len(items := _items(obj)):
            if owned or siblings * count <= MOST_ITEMS or isinstance(next(iter(items)), torch.nn.Parameter):
                queue.extend((*item, owned, siblings * count) for item in _named_items(path, obj))
            else:
                on_data(path, obj, items)
        queue.extend((*part, owned, siblings) for part in _parts(path, obj, names))
