"""Shallow copies of Python objects. Each ``save_*`` returns the function that puts its object back in place."""

from __future__ import annotations

import collections
import contextlib
import inspect
import operator
import random
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd, dynamo
from nbperf.core import reach
from nbperf.core.usercode import is_user_class, is_user_file, names_in

Undo = Callable[[], object]
_EMPTY_CELL = types.CellType()


def _same(now: Collection[object], then: Collection[object]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def save_dict(live: dict[Any, Any]) -> Undo:
    # A subclass's own methods may refuse changes or do more than store.
    base: Any = collections.OrderedDict if isinstance(live, collections.OrderedDict) else dict
    keys, values = list(base.keys(live)), list(base.values(live))

    def undo() -> None:
        if not (_same(base.keys(live), keys) and _same(base.values(live), values)):
            base.clear(live)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(live, key, value)

    return undo


def save_names(live: dict[str, Any], only: Collection[str] | None = None) -> Undo:
    """Globals are never cleared, since other threads read them, and Dynamo's own names are left to it."""
    saved = {name: value for name, value in live.items() if only is None or name in only}

    def undo() -> None:
        for name in (live.keys() if only is None else live.keys() & only) - saved.keys():
            if not dynamo.is_dynamo_global(name):
                del live[name]
        for name, value in saved.items():
            if (name not in live or live[name] is not value) and not dynamo.is_dynamo_global(name):
                live[name] = value

    return undo


def _save_collection(live: Any, base: Any) -> Undo:
    saved = list(base.__iter__(live))

    def undo() -> None:
        if not _same(live, saved):
            base.clear(live)
            (set.update if base is set else base.extend)(live, saved)

    return undo


def _save_instance(obj: object) -> Undo:
    kind, saved = type(obj), reach.slot_values(obj)

    def undo() -> None:
        if type(obj) is not kind:  # A lazy module changes its class on the first call.
            object.__setattr__(obj, "__class__", kind)
        for slot, value in saved.items():
            slot.__set__(obj, value)

    return undo


def _save_class(kind: type) -> Undo:
    saved = {name: value for name, value in vars(kind).items() if not name.startswith("__")}

    def undo() -> None:
        for name, value in saved.items():
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)

    return undo


def _save_cell(cell: types.CellType) -> Undo:
    value = cell.cell_contents
    return lambda: setattr(cell, "cell_contents", value)


def save_generator(generator: Any) -> Undo:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", bits)
    get, put = ("getstate", "setstate") if hasattr(generator, "getstate") else ("get_state", "set_state")
    state = getattr(generator, get)()
    return lambda: getattr(generator, put)(state)


def undoers(obj: Any) -> Iterator[Undo]:
    """What it takes to put one object back. The objects that it refers to are saved by themselves."""
    kind = type(obj)
    if issubclass(kind, dict):
        yield save_dict(obj)
    elif issubclass(kind, (list, set, collections.deque, bytearray)):
        yield _save_collection(obj, next(b for b in (list, set, collections.deque, bytearray) if issubclass(kind, b)))
    if kind is types.CellType:
        if obj != _EMPTY_CELL:
            yield _save_cell(obj)
    elif kind is types.FunctionType:
        if is_user_file(obj.__code__.co_filename):
            yield save_names(obj.__globals__, names_in(obj.__code__))
    elif issubclass(kind, type):
        if is_user_class(obj):
            yield _save_class(obj)
    elif issubclass(kind, (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)):
        if kind is not random.SystemRandom:
            yield save_generator(obj)
    elif reach.is_open(obj) and not issubclass(kind, (torch.Tensor, np.ndarray, tuple)):
        yield _save_instance(obj)
        if (own := reach.attributes(obj)) is not None and own is not obj:
            yield save_dict(own)


def fingerprint(obj: Any) -> object | None:
    """A value that changes with an object which cannot be put back: an iterator, an open file or a data frame.

    ``None`` for any other object.
    """
    kind = type(obj)
    with contextlib.suppress(Exception):
        if kind is types.GeneratorType:
            frame = obj.gi_frame
            state = inspect.getgeneratorlocals(obj).values()
            return frame and frame.f_lasti, [value if type(value) in reach.ATOMS else id(value) for value in state]
        if kind.__module__.startswith("pandas") and hasattr(kind, "shape"):
            return tuple(obj.shape)
        if issubclass(kind, autograd.LoaderIterator):
            return (obj._num_yielded,)
        if hasattr(kind, "tell"):
            return (obj.tell(),)
        if hasattr(kind, "__next__") and not reach.is_open(obj):
            return _position(obj)
    return None


def _position(iterator: Any) -> object:
    """Built-in iterators describe their position for pickling. One that will not is taken to have moved."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _, arguments, *state = iterator.__reduce__()
    except TypeError:
        return object()
    return [part if type(part) in reach.ATOMS else fingerprint(part) for part in (*arguments, *state)]
