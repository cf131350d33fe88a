"""Standing in for a function or a class under every name that has been bound to it."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbperf._compat.dynamo import transparent
from nbperf._compat.patching import Patches

#: Receives the original and its arguments, and makes the call.
Handler = Callable[..., Any]
#: The classes and default arguments of these hold functions of ``os``.
_EARLY_BINDERS = ("glob", "pathlib", "tempfile")


class Wrapped:
    """Like the built-in function or class that it stands for, it does not bind as a method."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call
        self.__module__ = getattr(original, "__module__", "")

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: object) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    # `os.stat in os.supports_follow_symlinks` has to stay true.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        """Pickled and copied by name, as the original is."""
        return str(self.__wrapped__.__qualname__)


class Wrappers:
    """A wrapper that outlives ``undo`` in some forgotten place only passes its calls on."""

    def __init__(self) -> None:
        self.patches = Patches()
        #: By the id of its original.
        self.by_original: dict[int, Any] = {}
        self._active = True
        self._searched: dict[str, object] = {}
        self._older = {name: each for name, each in list(sys.modules.items()) if name != "__main__"}

    def wrap(self, owner: Any, names: str, handler: Handler) -> None:
        """Wrap those of a module's or a class's attributes that exist and are not wrapped yet."""
        for name in names.split():
            original = inspect.getattr_static(owner, name, None)
            if isinstance(original, (staticmethod, classmethod)):
                self.patches.set(owner, name, type(original)(self._wrapper(original.__func__, handler, True)))
            elif callable(original) and id(getattr(original, "__wrapped__", None)) not in self.by_original:
                binds = isinstance(owner, type) and hasattr(type(original), "__get__")
                self.patches.set(owner, name, self._wrapper(original, handler, binds))

    def _wrapper(self, original: Any, handler: Handler, binds: bool) -> Any:
        @transparent
        def call(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        if id(original) not in self.by_original:
            as_function = binds or isinstance(original, types.FunctionType)
            self.by_original[id(original)] = functools.wraps(original)(call) if as_function else Wrapped(original, call)
        return self.by_original[id(original)]

    def rebind_imported(self) -> None:
        """Wrap what ``from os import remove`` has bound, in each module that has not been searched yet."""
        # Hashes stand in for ids here: every call of id() goes through the audit hook, and these are 100,000 or more.
        hashes = {object.__hash__(wrapper.__wrapped__) for wrapper in self.by_original.values()}
        for name, module in list(sys.modules.items()):
            if self._searched.get(name) is not module and isinstance(module, types.ModuleType):
                self._searched[name] = module
                holds_one = not hashes.isdisjoint(map(object.__hash__, list(names_of(module).values())))
                if holds_one and name.partition(".")[0] != "nbperf":
                    self._rebind(names_of(module), self.by_original, self.patches.set)
                if name.partition(".")[0] in _EARLY_BINDERS:
                    self._rebind_classes(each for each in names_of(module).values() if isinstance(each, type))

    def rebind_in_tables(self, wrapper: Any) -> None:
        """Wrap one function in every plain dict, as in NumPy's table of ways to open a file. This walks the heap."""
        original = wrapper.__wrapped__
        for table in gc.get_referrers(original):
            if type(table) is dict and table.keys().isdisjoint(("__wrapped__", "__module__", "__name__")):
                self._rebind(table, {id(original): wrapper}, self.patches.set)

    @staticmethod
    def _rebind(names: dict[str, Any], new: dict[int, Any], put: Callable[[Any, str, Any], None]) -> None:
        for name, value in list(names.items()):
            if id(value) in new:
                put(names, name, new[id(value)])

    def _rebind_classes(self, classes: Iterable[type]) -> None:
        for kind in classes:
            for name, value in list(vars(kind).items()):
                if id(inner := value.__func__ if isinstance(value, staticmethod) else value) in self.by_original:
                    self.patches.set(kind, name, staticmethod(self.by_original[id(inner)]))
                elif any(id(each) in self.by_original for each in getattr(value, "__defaults__", None) or ()):
                    defaults = tuple(self.by_original.get(id(each), each) for each in value.__defaults__)
                    copy = types.FunctionType(value.__code__, value.__globals__, name, defaults, value.__closure__)
                    self.patches.set(kind, name, copy)

    def undo(self) -> None:
        self._active = False
        self.patches.undo()
        # The notebook, and modules that were imported meanwhile, have bound the wrappers.
        originals = {id(wrapper): wrapper.__wrapped__ for wrapper in self.by_original.values()}
        for name, module in list(sys.modules.items()):
            if self._older.get(name) is not module and isinstance(module, types.ModuleType):
                self._rebind(names_of(module), originals, dict.__setitem__)


def names_of(module: types.ModuleType) -> dict[str, Any]:
    """Past a lazy module's ``__getattribute__``, which would load it."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names
