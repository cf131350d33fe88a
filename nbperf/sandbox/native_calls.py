"""Diverting the paths that are handed to native code, which opens files without Python's help."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import ModuleType, WrapperDescriptorType
from typing import Any

import torch

from nbperf._compat import serialization
from nbperf._compat.dynamo import untraced
from nbperf.observe.reach import has_native_state
from nbperf.sandbox.blocked import Blocked
from nbperf.sandbox.callers import Callers, is_trusted_call
from nbperf.sandbox.overlay import Overlay
from nbperf.sandbox.wrapping import Wrappers, names_of

#: Packages with native code that leave files to Python or, as torch does, have their writers listed.
#: In every other one, any path that the user's code passes is taken to be written to.
_KNOWN = re.compile(
    r"torch|functorch|triton|numpy|scipy|pandas|sklearn|PIL|matplotlib|contourpy|kiwisolver|yaml|regex|numba|llvmlite"
    r"|zmq|tornado|debugpy|_?pydevd\w*|psutil|msgspec|libcst|markupsafe|charset_normalizer|pydantic(_core)?|rpds|cuda"
    r"|google|grpc|coverage|greenlet|aiohttp|multidict|yarl|frozenlist|propcache|xxhash|_?cffi\w*|\w+__mypyc"
)
#: Packages that load their native code through ctypes or cffi, and so show no extension module.
_LOADS_LIBRARIES = {"xgboost", "lightgbm", "soundfile", "torchaudio", "torchcodec", "decord", "torchvision"}
_WRITERS = re.compile(r"write|save|dump|export|store|open|serialize|^file$|^connect$", re.IGNORECASE)
_READERS = re.compile(r"read|load|from|decode|parse|import|safe_open|capture|dataset|^get|^is_", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\0\n]*[/\\][^\0\n]*|[^\0\n]*\w\.[A-Za-z]\w{0,11}")
_LONGEST_PATH = 1024
_IMMUTABLE_TYPE = 1 << 8
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)


@functools.lru_cache(maxsize=2**16)
def _may_write(name: str) -> bool:
    return bool(_WRITERS.search(name))


def _only_reads(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = [*args, *kwargs.values()]
    if name == "from_file":  # torch maps the file, and shares its changes if told to.
        return not any(each is True for each in given)
    modes = [each for each in given if isinstance(each, str) and re.fullmatch(r"[rwax][bt+-]*", each)]
    if modes:
        return all(each in ("r", "rb", "rt") for each in modes)
    if kwargs.get("readonly") or (_READERS.search(name) and not re.search("write|save|(?<!de)serialize", name, re.I)):
        return True
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return inspect.signature(function).parameters["mode"].default in ("r", "rb")
    return False


class NativeCalls:
    """``words`` are the names in the user's code, and ``reached`` the ids of the objects that it has in hand."""

    def __init__(
        self, overlay: Overlay, callers: Callers, wrappers: Wrappers, words: Collection[str], reached: Collection[int]
    ) -> None:
        self._overlay, self._callers, self._wrappers = overlay, callers, wrappers
        self._words, self._reached = words, reached
        self._done: set[object] = set()
        self._unknown = set(_LOADS_LIBRARIES)
        for owner, names in serialization.path_takers():
            for name in names.split():
                self._wrap(owner, name, certain=True)

    def refresh(self) -> None:
        """Cover the packages that have been imported so far."""
        modules = {name: each for name, each in list(sys.modules.items()) if isinstance(each, ModuleType)}
        new = {name: each for name, each in modules.items() if name not in self._done}
        for name, module in new.items():
            if str(names_of(module).get("__file__")).endswith(_EXTENSIONS):
                package = name.partition(".")[0]
                if package not in sys.stdlib_module_names and not _KNOWN.fullmatch(package):
                    self._unknown.add(package)
        for name, module in new.items():
            if name in ("_sqlite3", "_dbm", "_gdbm"):
                self._wrap(module, "connect" if name == "_sqlite3" else "open", certain=True)
            elif name.partition(".")[0] in self._unknown:
                for owner, attribute in self._entry_points(module, name.partition(".")[0]):
                    self._wrap(owner, attribute)
            self._done.add(name)

    def _is_wanted(self, name: object, value: object) -> bool:
        if not isinstance(name, str) or name[:1] == "_":
            return False
        return name in self._words or id(value) in self._reached or _may_write(name)

    def _entry_points(self, module: ModuleType, package: str) -> Iterator[tuple[Any, str]]:
        for name, value in list(names_of(module).items()):
            is_class = issubclass(type(value), type)
            if not (is_class or (callable(value) and self._is_wanted(name, value) and inspect.isroutine(value))):
                continue
            home = str(getattr(value, "__module__", None) or package).partition(".")[0]
            if home not in (package, "builtins") or getattr(sys.modules["builtins"], name, None) is value:
                continue
            open_class = is_class and not value.__flags__ & _IMMUTABLE_TYPE
            if open_class and id(value) not in self._done:
                self._done.add(id(value))
                yield from ((value, each) for each in list(vars(value)) if self._is_wanted(each, None))
            if not self._is_wanted(name, value) or (is_class and issubclass(value, (BaseException, torch.nn.Module))):
                continue
            if open_class and not isinstance(value.__init__, WrapperDescriptorType):
                yield next(base for base in value.__mro__ if "__init__" in vars(base)), "__init__"
            elif not is_class or has_native_state(value):
                yield module, name

    def _wrap(self, owner: Any, name: str, certain: bool = False) -> None:
        value = inspect.getattr_static(owner, name, None)
        if inspect.isroutine(value) or (isinstance(value, type) and isinstance(owner, ModuleType)):
            called = owner.__name__ if name.startswith("__") else name
            with contextlib.suppress(AttributeError, TypeError):  # A class may refuse.
                self._wrappers.wrap(owner, name, functools.partial(self._call, called, certain))

    def _call(self, name: str, certain: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        takes_text = any(isinstance(each, (str, os.PathLike)) for each in (*args, *kwargs.values()))
        if takes_text or name == "connect":
            args, kwargs = self._diverted(name, certain, original, args, kwargs)
        return original(*args, **kwargs)

    @untraced
    def _diverted(self, name: str, certain: bool, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._callers.in_trial() or is_trusted_call():
            return args, kwargs
        if name == "connect" and not certain:
            raise Blocked("connects to a database")
        reads = _only_reads(function, name, args, kwargs)

        def divert(value: Any) -> Any:
            if not isinstance(value, (str, os.PathLike)) or not self._is_path(value, name, certain):
                return value
            path = os.fsdecode(value)
            if path.startswith("file:"):  # SQLite's URI.
                path, mark, options = path.removeprefix("file:").partition("?")
                return value if "mode=ro" in options else f"file:{divert(path)}{mark}{options}"
            with self._callers.passing():
                place = self._overlay.reading(path) if reads else self._overlay.writing_all(path)
            return value if place == path else place if isinstance(value, str) else Path(place)

        return tuple(map(divert, args)), {key: divert(value) for key, value in kwargs.items()}

    @staticmethod
    def _is_path(value: Any, name: str, certain: bool) -> bool:
        text = os.fsdecode(value)
        if not 0 < len(text) <= _LONGEST_PATH or "\0" in text or text == ":memory:":
            return False
        if certain:
            return True
        if not os.path.isdir(os.path.dirname(text.rstrip(os.sep)) or os.curdir):
            return False
        # A plain word is far more often an option or a column than the folder of that name.
        looks_like_one = not isinstance(value, str) or (text != os.sep and _FILE_NAME.fullmatch(text))
        return bool(looks_like_one or os.path.isfile(text) or (os.path.isdir(text) and _WRITERS.search(name)))
