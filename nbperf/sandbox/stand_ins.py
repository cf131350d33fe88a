"""What trials get in place of an object that could not be put back. The object itself is never used.

An iterator is replaced by one that can be rewound, a native object by a copy, and the rest by one that refuses.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import ctypes
import functools
import inspect
import io
import operator
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from nbperf._compat import autograd
from nbperf._compat.dynamo import untraced
from nbperf.observe import reach
from nbperf.observe.usercode import is_user_class, names_in
from nbperf.sandbox.blocked import Blocked, discards_result

#: Native objects of these packages are values, or hold no state that a training cell changes.
_VALUES = re.compile(
    r"(torch|numpy|pandas|scipy|sklearn|PIL|matplotlib|kiwisolver|contourpy|tokenizers|sentencepiece|tiktoken|_?regex"
    r"|rdkit|pydantic_core|google|yaml|zmq|msgspec|numba|triton|_cython\w*|safetensors|rpds)\.|pyarrow\.(?!.*Writer)"
)
#: The parts of Python's own library whose native objects have state.
_STATEFUL = re.compile(r"_?(sqlite3|dbm|gdbm|mmap|zlib|bz2|lzma|hashlib|pickle)\.")
#: These act on another process or on a server.
_REMOTE = re.compile(
    r"subprocess\.Popen|concurrent\.futures\.process\.|ctypes\.CDLL|(comet_ml|neptune|clearml|aim)\."
    r"|multiprocessing\.(pool\.Pool|queues\.|connection\.|managers\.BaseProxy|process\.)"
)
_BUILT_IN = {type({}.keys()), type({}.values()), type({}.items()), *filter(callable, vars(types).values())}


class Rewinding:
    """Gives the same kind of items as the user's iterator, which stays where it is."""

    def __init__(self, original: Any, name: str) -> None:
        self._original, self._name = original, name
        self._copy: Any = None

    def rewind(self) -> None:
        self._copy = None

    @untraced
    def _iterator(self) -> Any:
        if self._copy is None:
            try:
                self._copy = _copy_iterator(self._original)
            except (TypeError, KeyError, ValueError):
                raise Blocked(f"uses up `{self._name}`, which cannot be rewound") from None
        return self._copy

    def __iter__(self) -> Rewinding:
        return self

    def __next__(self) -> Any:
        return next(self._iterator())

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator(), name)


def _copy_iterator(value: Any) -> Any:
    """A generator or a loader starts over. Python's other iterators describe themselves for pickling."""
    kind: Any = type(value)
    if kind in (tuple, list) and any(map(_is_iterator, map(type, value))):
        return kind(map(_copy_iterator, value))
    if not _is_iterator(kind):
        return value
    if issubclass(kind, autograd.LoaderIterator):
        return iter(autograd.loader_of(value))
    if kind is types.GeneratorType:
        return _restart(value) if value.gi_frame else value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        make, arguments, *state = value.__reduce__()
        new = make(*map(_copy_iterator, arguments))
        if state and state[0] is not None:
            new.__setstate__(_copy_state(state[0]))
    return new


def _copy_state(state: Any) -> Any:
    if type(state) is tuple:
        return tuple(list(each) if type(each) is list else _copy_iterator(each) for each in state)
    return state


def _restart(generator: Any) -> Any:
    code, own = generator.gi_code, dict(generator.gi_frame.f_locals)
    cells = tuple(types.CellType(own[name]) for name in code.co_freevars)
    names = iter(code.co_varnames)
    args = [_copy_iterator(own[next(names)]) for _ in range(code.co_argcount)]
    kwargs = {name: _copy_iterator(own[name]) for name in (next(names) for _ in range(code.co_kwonlyargcount))}
    args += own[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
    kwargs |= own[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return types.FunctionType(code, generator.gi_frame.f_globals, closure=cells)(*args, **kwargs)


class Refusing:
    """Leaves out a call whose result is not used, and blocks every other use."""

    def __init__(self, name: str, kind: str, left_out: Callable[[Blocked], None]) -> None:
        vars(self).update(_what=f"uses `{name}` (a {kind}), which cannot be rolled back", _left_out=left_out)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> None:
        if not discards_result(sys._getframe(1)):
            self._refuse()
        self._leave_out()

    def _leave_out(self, *args: object) -> None:
        self._left_out(Blocked(self._what))

    def _refuse(self, *args: object) -> NoReturn:
        raise Blocked(self._what)

    __setattr__ = __setitem__ = __delitem__ = _leave_out
    __getitem__ = __iter__ = __next__ = __len__ = __contains__ = __enter__ = __exit__ = __index__ = _refuse

    def __bool__(self) -> bool:
        return True


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _is_iterator(kind: Any) -> bool:
    """One whose position is not in attributes that a snapshot can put back."""
    if not hasattr(kind, "__next__") or issubclass(kind, (io.IOBase, Rewinding, Refusing, *weakref.ProxyTypes)):
        return False
    return not _STATEFUL.match(_name(kind)) and (reach.has_native_state(kind) or not reach.is_open_class(kind))


@functools.lru_cache(maxsize=1024)
def _is_remote(kind: type) -> bool:
    names = [_name(base) for base in kind.__mro__]
    is_remote = any(map(_REMOTE.match, names)) and "multiprocessing.pool.ThreadPool" not in names
    return is_remote or issubclass(kind, ctypes._CFuncPtr)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _is_unknown(kind: type) -> bool:
    """Whether it keeps state in native memory that nbperf knows nothing of."""
    native = list(filter(reach.has_native_state, kind.__mro__))
    if not native or any(_VALUES.match(_name(base)) for base in native):
        return False
    root = native[-1]
    if root.__module__ == "builtins":  # So claims many an extension's class.
        return not (root in _BUILT_IN or vars(builtins).get(root.__name__) is root or root.__name__ == "PyCapsule")
    return root.__module__.partition(".")[0] not in sys.stdlib_module_names or bool(_STATEFUL.match(_name(root)))


def _is_read_only(obj: Any) -> bool:
    with contextlib.suppress(Exception):
        if _name(type(obj)).startswith("h5py."):
            return bool(sys.modules["h5py"].h5i.get_file_id(obj).get_intent() == 0)
        if type(obj).__name__ == "Environment":  # LMDB's.
            return bool(obj.flags()["readonly"])
    return False


def _cannot_seek_back(file: Any) -> bool:
    """As with a pipe, or a text file that a loop has begun to read."""
    with contextlib.suppress(ValueError):  # A closed file stays as it is.
        if file.readable() and not file.writable() and file is not sys.stdin:
            try:
                file.tell()
            except OSError:
                return True
    return False


class StandIns:
    """``wrappers`` maps the ids of some functions to those that stand in for them."""

    def __init__(self, wrappers: Mapping[int, Any], left_out: Callable[[Blocked], None]) -> None:
        self._wrappers, self._left_out = wrappers, left_out
        self._makers: dict[int, Callable[[], Any]] = {}
        self._made: dict[int, tuple[Any, Any]] = {}
        self._undo: list[Callable[[], object]] = []
        self.iterators: list[Rewinding] = []

    def consider(self, name: str, obj: Any, *, only_iterators: bool) -> None:
        kind: type = type(obj)
        refusing = functools.partial(Refusing, name, kind.__name__, self._left_out)
        if _is_iterator(kind):
            self._makers[id(obj)] = functools.partial(self._rewinding, obj, name)
        elif only_iterators:
            return
        elif id(obj) in self._wrappers:
            self._makers[id(obj)] = lambda: self._wrappers[id(obj)]
        elif _is_remote(kind) or (issubclass(kind, io.IOBase) and _cannot_seek_back(obj)):
            self._makers[id(obj)] = refusing
        elif _is_unknown(kind) and not _is_read_only(obj):
            self._makers[id(obj)] = functools.partial(_copy_or, obj, refusing)

    def _rewinding(self, obj: Any, name: str) -> Rewinding:
        self.iterators.append(Rewinding(obj, name))
        return self.iterators[-1]

    def _replacement(self, value: Any) -> Any:
        """Also for a tuple, a bound method or a partial, which cannot be changed in place."""
        kind = type(value)
        if id(value) in self._makers:
            if id(value) not in self._made:
                self._made[id(value)] = value, self._makers[id(value)]()
            return self._made[id(value)][1]
        if issubclass(kind, tuple):
            items = list(map(self._replacement, value))
            return value if all(map(operator.is_, items, value)) else getattr(kind, "_make", kind)(items)
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            owner = self._replacement(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is functools.partial:
            call = value.func, *value.args
            return value if (new := self._replacement(call)) is call else functools.partial(*new, **value.keywords)
        return value

    def _swap(self, items: Iterable[tuple[Any, Any]], put: Callable[[Any, Any], object]) -> None:
        for key, value in list(items):
            if type(value) not in reach.ATOMS and (new := self._replacement(value)) is not value:
                self._undo.append(functools.partial(put, key, value))
                put(key, new)

    def swap(self, holders: Iterable[Any]) -> None:
        """Put the stand-ins in the place of each object that ``consider`` has found to need one."""
        for holder in holders if self._makers else ():
            if isinstance(holder, DataLoader) and (workers := vars(holder).get("_iterator")) is not None:
                self._undo.append(functools.partial(vars(holder).__setitem__, "_iterator", workers))
                vars(holder)["_iterator"] = None  # Trials start workers of their own.
            for items, put in _places(holder):
                self._swap(items, put)
        self._makers.clear()

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._made.clear()
        self.iterators.clear()


def _copy_or(obj: object, otherwise: Callable[[], object]) -> object:
    try:
        return copy.deepcopy(obj)
    except Exception:  # Whatever a library raises for an object that cannot be pickled.
        return otherwise()


def _places(holder: Any) -> Iterator[tuple[Iterable[tuple[Any, Any]], Callable[[Any, Any], object]]]:
    """The keys and values in an object, with the function that sets one."""
    kind = type(holder)
    if issubclass(kind, dict):
        yield dict.items(holder), functools.partial(dict.__setitem__, holder)
    elif issubclass(kind, list):
        yield enumerate(holder), functools.partial(list.__setitem__, holder)
    if kind is types.CellType and holder != types.CellType():
        yield [("cell_contents", holder.cell_contents)], functools.partial(setattr, holder)
    elif reach.is_user_function(holder):
        names = holder.__globals__
        yield [(name, names[name]) for name in names_in(holder.__code__) & names.keys()], names.__setitem__
        yield [("__defaults__", holder.__defaults__)], functools.partial(setattr, holder)
    elif (issubclass(kind, type) and is_user_class(holder)) or reach.is_user_module(holder):
        yield vars(holder).items(), functools.partial(setattr, holder)
    elif reach.is_open(holder):
        own = reach.attributes(holder) or {}
        yield own.items(), own.__setitem__
        yield reach.slot_values(holder).items(), lambda slot, value: slot.__set__(holder, value)
