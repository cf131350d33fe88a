"""Walking from the names that a workload mentions to every object that it may change."""

from __future__ import annotations

import argparse
import collections
import functools
import io
import logging
import random
import re
import socket
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import autograd
from nbperf.core.usercode import is_user_class, is_user_file, names_in

#: A longer container outside a model or an optimizer is data: it is visited, but its items are not.
MOST_ITEMS = 2000
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range, torch.dtype, torch.device, torch.Size})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_LEAVES = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_PLAIN_STANDARD = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
# Rolling these back would put them at odds with a screen, a server or a cache that cannot be rolled back.
_OUTSIDE = re.compile(
    r"(IPython|ipykernel|ipywidgets|traitlets|zmq|tqdm|rich|matplotlib|pandas|wandb|mlflow|tensorboardX?|fsspec|nbperf"
    r"|comet_ml|neptune|clearml|requests|urllib3|httpx|google\.colab|_pytest|sympy|triton"
    r"|torch\.(_dynamo|_inductor|_ops|utils\.tensorboard|fx\.graph|fx\.node|profiler))\."
)
_LIVE = (threading.Thread, socket.socket, io.IOBase, logging.Handler, autograd.LoaderIterator)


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
def _is_open_class(kind: type) -> bool:
    if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer, *_PLAIN_STANDARD)):
        return True
    if issubclass(kind, (type, types.ModuleType, *_LIVE)):
        return False
    # By its bases too: Colab's shell, for one, is a subclass of IPython's from another package.
    if any(_OUTSIDE.match(f"{base.__module__}.") for base in kind.__mro__):
        return False
    return is_user_class(kind) or str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names


def is_open(obj: object) -> bool:
    """Whether an instance's attributes are plain state, which can be read and put back."""
    kind: type = type(obj)
    return _is_open_class(kind)


def _items(path: str, obj: Any, whole: bool) -> Iterator[tuple[str, object]]:
    values = dict.values(obj) if isinstance(obj, dict) else obj
    if len(values) > MOST_ITEMS and not whole and not isinstance(next(iter(values)), torch.nn.Parameter):
        return
    keys = dict.keys(obj) if isinstance(obj, dict) else range(len(values))
    for key, value in zip(list(keys), list(values), strict=False):
        if type(value) not in ATOMS:
            yield f"{path}[{key!r}]" if isinstance(key, (str, int)) else f"{path}[...]", value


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


def _parts(path: str, obj: Any, whole: bool, mentioned: set[str]) -> Iterator[tuple[str, object]]:
    kind = type(obj)
    if issubclass(kind, (dict, *_SEQUENCES)):
        yield from _items(path, obj, whole)
    if kind is types.FunctionType:
        yield from _function_parts(path, obj)
    elif kind is types.CellType:
        if obj != types.CellType():
            yield path, obj.cell_contents
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from ((f"{path}.__self__", obj.__self__), (path, getattr(obj, "__func__", None)))
    elif kind in (staticmethod, classmethod, property):
        yield path, obj.fget if kind is property else obj.__func__
    elif kind is functools.partial:
        yield from ((path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords))
    elif issubclass(kind, types.ModuleType):
        if is_user_file(vars(obj).get("__file__") or "<frozen"):
            yield from ((f"{path}.{name}", vars(obj)[name]) for name in sorted(mentioned & vars(obj).keys()))
    elif issubclass(kind, type):
        if is_user_class(obj):
            yield from ((f"{path}.{name}", value) for name, value in vars(obj).items() if name[:4] != "__an")
            yield from ((base.__name__, base) for base in obj.__bases__)
    elif not issubclass(kind, (torch.Tensor, *_LEAVES)) and is_open(obj):
        yield kind.__name__, kind
        if issubclass(kind, torch.nn.Module):
            yield from ((f"{path}.{name}", child) for name, child in vars(obj).get("_modules", {}).items())
        yield from ((f"{path}.{name}", value) for name, value in list((attributes(obj) or {}).items()))
        yield from ((f"{path}.{slot.__name__}", value) for slot, value in slot_values(obj).items())


def reach(
    roots: Mapping[str, object],
    mentioned: Iterable[str] = (),
    *,
    skip: Callable[[object], bool] = lambda obj: False,
    descend: Callable[[object], bool] = lambda obj: True,
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each reachable object once, with its shortest path and whether a model or optimizer owns it.

    The walk goes through containers, attributes, closures and the globals that the user's functions name.
    It runs none of the user's code.
    """
    names = set(mentioned)
    queue = collections.deque((path, obj, False) for path, obj in roots.items())
    seen: dict[int, object] = {}
    while queue:
        path, obj, owned = queue.popleft()
        if type(obj) in ATOMS or id(obj) in seen or skip(obj):
            continue
        seen[id(obj)] = obj
        if issubclass(type(obj), (torch.nn.Module, torch.optim.Optimizer)):
            owned = True
        elif issubclass(type(obj), (Dataset, DataLoader, type, types.FunctionType)):
            owned = False
        yield path, obj, owned
        if descend(obj):
            queue.extend((part_path, part, owned) for part_path, part in _parts(path, obj, owned, names))
