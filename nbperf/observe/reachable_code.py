"""The user's functions that running code, or an object, can lead to by the names that it reads."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nbperf.observe.reach import is_frame, is_user_function, reach
from nbperf.observe.usercode import nested_code, variables_of

_CALLED_UNNAMED = {"forward", "__call__"}
_DATA = (Dataset, DataLoader, torch.optim.Optimizer, np.ndarray, list, tuple, set, frozenset, collections.deque)
#: A larger container holds data, and no code. The search ends after so many objects.
_MOST_ITEMS, _MOST_OBJECTS = 256, 50_000


@functools.lru_cache(maxsize=4096)
def names_read(code: CodeType) -> list[tuple[int, object, str]]:
    """Each with its line and, for an attribute, what was read before it."""
    found: list[tuple[int, object, str]] = []
    starts, line, before = dict(dis.findlinestarts(code)), code.co_firstlineno, None
    for each in dis.get_instructions(code):
        line = starts.get(each.offset) or line
        if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST" and isinstance(each.argval, str):
            found.append((line, (before or "") if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None, each.argval))
        before = each.argval
    return found


def _may_hold_code(obj: Any) -> bool:
    kind: Any = dict if issubclass(type(obj), dict) else type(obj)
    if kind in (dict, list, tuple):
        return bool(kind.__len__(obj) <= _MOST_ITEMS)
    return not (issubclass(kind, _DATA) or is_frame(obj))


class ReachableCode:
    """A method has to be named, and ``__init__`` never counts. Data sets are left out."""

    def __init__(self, *objects: object, running: Iterable[FrameType] = ()) -> None:
        self.codes: set[CodeType] = set()
        #: The classes of the objects on the way, and the native functions among those.
        self.classes: set[type] = set()
        self.natives: list[object] = []
        found = list(objects)
        for frame in running:
            own = [each for each in nested_code(frame.f_code) if each is frame.f_code or each.co_name[0] == "<"]
            self.codes.update(own)
            scope = collections.ChainMap(variables_of(frame), frame.f_globals)
            found += (scope.get(name) for code in own for _, owner, name in names_read(code) if owner is None)
        roots = {str(id(each)): each for each in found}
        #: Every name that the code reads.
        self.words: set[str] = set()
        while (words := {name for code in self.codes for *_, name in names_read(code)} | _CALLED_UNNAMED) != self.words:
            self.words = words
            walk = reach(roots, words, skip=self._is_unnamed, descend=_may_hold_code)
            for _, obj, _ in itertools.islice(walk, _MOST_OBJECTS):
                self.classes.add(type(obj))
                if is_user_function(obj):
                    self.codes.update(nested_code(obj.__code__))
                elif type(obj) is BuiltinFunctionType:
                    self.natives.append(obj)

    def _is_unnamed(self, obj: Any) -> bool:
        is_method = is_user_function(obj) and "." in obj.__qualname__.rpartition(">.")[2]
        return is_method and (obj.__name__ not in self.words or obj.__name__ == "__init__")
