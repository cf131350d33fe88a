"""Python values as they were at one moment, with a quick check that none has changed.

The check runs before every replay of a graph, so it is a few comparisons of whole lists.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd
from nbperf._compat.patching import Patches
from nbperf.observe.reach import ATOMS

_COMPARISON_ERRORS = (LookupError, RuntimeError, ValueError, TypeError)
_address, _shape, _strides = torch.Tensor.data_ptr, operator.attrgetter("shape"), torch.Tensor.stride


def is_plain(value: Any) -> bool:
    """Whether a value never changes, so that any equal one can take its place."""
    kind = type(value)
    return kind in ATOMS or issubclass(kind, np.generic) or (kind is tuple and all(map(is_plain, value)))


def _equal(now: Any, then: Any) -> bool:
    return now is then or (is_plain(then) and type(now) is type(then) and bool(now == then))


class SavedValues:
    def __init__(self) -> None:
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._names: list[str] = []
        self._absent: tuple[list[Any], list[Any], list[str]] = [], [], []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._item_names: list[Callable[[Any], str]] = []
        #: The same containers for the quick check: the empty ones, as most tables of hooks are, and the others.
        self._empty: list[Any] = []
        self._filled: tuple[list[Any], list[Any]] = [], []
        self._reads: list[tuple[Callable[[], object], object, str]] = []
        self.tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        #: Memory that has been freed may come back at the same address. ``_freed`` gets each that goes.
        self._memories: list[weakref.ref[Any]] = []
        self._freed: list[object] = []
        self._shapes: list[object] = []
        self._strides: list[object] = []
        self._weights: list[torch.Tensor] = []
        self._settings: list[object] = []
        self._needs_grad: list[bool] = []
        self._tensor_names: list[str] = []
        self._classes: dict[int, tuple[type, object]] = {}

    def add_item(self, holder: Any, key: Any, name: str) -> Any:
        """One item of a mapping or a list, which is returned. In a mapping it may be absent, and has to stay so."""
        if not isinstance(holder, (list, collections.deque)) and key not in holder:
            for column, part in zip(self._absent, (holder, key, name), strict=True):
                column.append(part)
            return None
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(holder[key])
        self._names.append(name)
        return self._values[-1]

    def attributes_of(self, kind: type) -> Any:
        """The holder to use for a class's attributes, which only the class can put back."""
        own = vars(kind)
        self._classes[id(own)] = kind, own
        return own

    def add_container(self, container: Any, item_name: Callable[[Any], str]) -> None:
        """A dict, list, set or deque. ``item_name`` names the item at a key or, for ``None``, the container."""
        self._containers.append(container)
        self._copies.append(dict(container) if isinstance(container, dict) else type(container)(container))
        self._item_names.append(item_name)
        if not container:
            self._empty.append(container)
            return
        self._filled[0].append(container)
        self._filled[1].append(self._copies[-1])
        if not isinstance(container, set):
            # `==` would take a tensor for another of the same value.
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if not is_plain(value) and not (issubclass(type(value), (dict, set)) and not value):
                    self.add_item(container, key, item_name(key))

    def add_read(self, read: Callable[[], object], name: str) -> None:
        """Anything else, by a function whose result can be compared."""
        self._reads.append((read, read(), name))

    def add_check(self, holds: Callable[[], bool], name: str) -> None:
        self._reads.append((holds, True, name))

    def add_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """One that is read where it is. It has to keep its memory, its shape, its need for a gradient and its hooks."""
        self.tensors.append(tensor)
        self._addresses.append(_address(tensor))
        self._memories.append(weakref.ref(tensor.untyped_storage(), self._freed.append))
        self._shapes.append(tensor.shape)
        self._strides.append(tensor.stride())
        self._needs_grad.append(tensor.requires_grad)
        self._tensor_names.append(name)
        if tensor.requires_grad:
            self._weights.append(tensor)
            self._settings.append(autograd.HOOKS(tensor))

    def hold(self) -> bool:
        try:
            now = list(map(operator.getitem, self._holders, self._keys))
            if not all(map(operator.is_, now, self._values)):
                if not all(map(_equal, now, self._values)):
                    return False
                self._values = now
            return (
                not (self._freed or any(self._empty))
                and operator.eq(*self._filled)
                and not any(map(operator.contains, *self._absent[:2]))
                and all(read() == value for read, value, _ in self._reads)
                and list(map(_address, self.tensors)) == self._addresses
                and list(map(_shape, self.tensors)) == self._shapes
                and list(map(_strides, self.tensors)) == self._strides
                and list(map(autograd.NEEDS_GRAD, self.tensors)) == self._needs_grad
                and list(map(autograd.HOOKS, self._weights)) == self._settings
            )
        except _COMPARISON_ERRORS:
            return False

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """Give attributes, globals and the items of dicts their saved values for a block."""
        items = [*zip(self._holders, self._keys, self._values, strict=True)]
        for container, saved in zip(self._containers, self._copies, strict=True):
            items += ((container, *item) for item in saved.items()) if isinstance(saved, dict) else ()
        with Patches() as patches:
            for holder, key, value in items:
                if isinstance(holder, dict) and not _has(holder, key, value):
                    patches.set(holder, key, value)
            yield

    def restore(self) -> None:
        for container, saved in zip(self._containers, self._copies, strict=True):
            if _ids(container) != _ids(saved):
                container.clear()
                for key, value in saved.items() if isinstance(saved, dict) else ():
                    container[key] = value
                if not isinstance(saved, dict):
                    (container.update if isinstance(saved, set) else container.extend)(saved)
        for holder, key, value in zip(self._holders, self._keys, self._values, strict=True):
            if isinstance(holder, dict) and not _has(holder, key, value):
                holder[key] = value
            elif id(holder) in self._classes and not _has(holder, key, value):
                setattr(self._classes[id(holder)][0], key, value)
        for holder, key, _ in zip(*self._absent, strict=True):
            if isinstance(holder, dict):
                holder.pop(key, None)
            elif id(holder) in self._classes and key in holder:
                delattr(self._classes[id(holder)][0], key)

    def first_change(self) -> str:
        """The name of something that has changed, or nothing."""
        if self.hold():
            return ""
        items = zip(self._holders, self._keys, self._values, self._names, strict=True)
        tensors = zip(self.tensors, self._addresses, self._shapes, self._needs_grad, self._tensor_names, strict=True)
        changed = itertools.chain(
            (name for holder, key, then, name in items if not _has(holder, key, then)),
            (name for holder, key, name in zip(*self._absent, strict=True) if key in holder),
            map(_changed_item, self._containers, self._copies, self._item_names),
            (name for read, then, name in self._reads if read() != then),
            (name for each, *then, name in tensors if [_address(each), each.shape, each.requires_grad] != then),
            (name for memory, name in zip(self._memories, self._tensor_names, strict=True) if memory() is None),
        )
        return next(filter(None, changed), "a weight's hooks or layout")


def _ids(container: Any) -> set[object]:
    return set(
        zip(container, map(id, container.values()), strict=True)
        if isinstance(container, dict)
        else enumerate(map(id, container))
    )


def _has(holder: Any, key: Any, value: Any) -> bool:
    try:
        return _equal(holder[key], value)
    except _COMPARISON_ERRORS:
        return False


def _changed_item(now: Any, then: Any, item_name: Callable[[Any], str]) -> str:
    try:
        if now == then:
            return ""
    except _COMPARISON_ERRORS:
        pass
    keys = [*now, *then] if isinstance(now, dict) else ()
    return item_name(
        next((key for key in keys if key not in now or key not in then or not _has(now, key, then[key])), None)
    )
