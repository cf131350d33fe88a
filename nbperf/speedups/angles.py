"""Following values that have been rounded to 16 bits, to see whether they become angles.

In bfloat16 a time step of 900 is off by up to 2, and so is its sine. A check on the first steps cannot show that.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import linecache
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import autograd, dispatch, modes
from nbperf._compat.autograd import dense_memory_of
from nbperf.observe.reach import is_frame, is_user_function, reach
from nbperf.observe.usercode import Place, nested_code
from nbperf.speedups.graphs.module_audit import PERIODIC, Audited
from nbperf.speedups.guard.call_trace import CallTrace

#: Their functions take no tensor.
_NO_TENSORS = ("math", "np", "numpy")
_CALLED_UNNAMED = {"forward", "__call__"}
_DATA = (Dataset, DataLoader, torch.optim.Optimizer, np.ndarray, list, tuple, set, frozenset, collections.deque)
#: A larger container holds data, and no code. The search ends after so many objects.
_MOST_ITEMS, _MOST_OBJECTS = 256, 50_000

#: A line of code that names a periodic function, and that function.
Written = dict[tuple[CodeType, int], str]


class RoundedAngle(Exception):
    """Why a call cannot run with fewer digits. ``place`` is for a line that is not running."""

    def __init__(self, function: str, place: Place | None = None, *, is_sure: bool = True) -> None:
        verb, what = "would" if is_sure else "might", f"what goes into `{function}`" if function else "an angle"
        super().__init__(f"it {verb} round {what}, which harms once that is large")
        self.place = place


@functools.lru_cache(maxsize=4096)
def _loaded(code: CodeType) -> list[tuple[int, object, str]]:
    """Each name that it reads, with its line and what it may be an attribute of."""
    found: list[tuple[int, object, str]] = []
    starts, line, before = dict(dis.findlinestarts(code)), code.co_firstlineno, None
    for each in dis.get_instructions(code):
        line = starts.get(each.offset) or line
        if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST" and isinstance(each.argval, str):
            found.append((line, before if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None, each.argval))
        before = each.argval
    return found


def _written_in(code: CodeType, names: Mapping[str, object]) -> Iterator[tuple[tuple[CodeType, int], str]]:
    """Not ``math.cos``, nor a table such as ``self.cos``. ``names`` are its globals."""
    for line, owner, name in _loaded(code):
        if name in PERIODIC and owner not in _NO_TENSORS:
            is_called = owner == "torch" or re.search(rf"\b{name}\(", linecache.getline(code.co_filename, line))
            of_numbers = owner is None and names.get(name, code) in (vars(math).get(name), vars(np).get(name))
            yield from [((code, line), name)] * bool(is_called and not of_numbers)


def _may_hold_code(obj: Any) -> bool:
    kind = type(obj)
    if issubclass(kind, dict) or kind in (list, tuple):
        return (dict if issubclass(kind, dict) else kind).__len__(obj) <= _MOST_ITEMS
    return not (issubclass(kind, _DATA) or is_frame(obj))


def _written(roots: dict[str, object], running: Iterable[FrameType] = ()) -> Written:
    """In the running code, and in the user's functions that it or ``roots`` lead to. A method has to be named."""

    def is_unnamed(obj: Any) -> bool:
        return is_user_function(obj) and "." in obj.__qualname__.rpartition(">.")[2] and obj.__name__ not in words

    codes: dict[CodeType, Mapping[str, object]] = {}
    for number, frame in enumerate(running):
        own = [each for each in nested_code(frame.f_code) if each is frame.f_code or each.co_name[0] == "<"]
        codes |= dict.fromkeys(own, frame.f_globals)
        named = (name for code in own for _, owner, name in _loaded(code) if owner is None)
        scope = collections.ChainMap(dict(frame.f_locals), frame.f_globals)
        roots |= {f"{number}.{name}": scope.get(name) for name in named}
    words: set[str] = set()
    while words != (words := _CALLED_UNNAMED | {name for code in codes for *_, name in _loaded(code)} - {"__init__"}):
        found = itertools.islice(reach(roots, words, skip=is_unnamed, descend=_may_hold_code), _MOST_OBJECTS)
        for function in filter(is_user_function, (obj for _, obj, _ in found)):
            codes |= dict.fromkeys(nested_code(function.__code__), function.__globals__)
    return dict(pair for code, names in codes.items() for pair in _written_in(code, names))


def _refuse(lines: Written) -> None:
    for (code, line), name in sorted(lines.items(), key=lambda item: (item[0][0].co_filename, item[0][1])):
        raise RoundedAngle(name, (code.co_filename, line, code.co_name), is_sure=False)


def check_inside(module: torch.nn.Module, run: Callable[[], Any], audited: Audited) -> bool:
    """Raise ``RoundedAngle`` if a call takes one, or if another call could do so unseen.

    Returns whether the module has a sine on a line that another shape may lead to.
    """
    written, trace = _written({"": module}), CallTrace(within=audited.trace)
    rounded: dict[int, bool] = {}
    taken: set[str] = set()

    def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], operator: Callable[[], Any]) -> Any:
        inputs = [] if name.endswith("_like") or name.startswith("new_") else autograd.tensors_in((args, kwargs))
        is_rounded = any(rounded.get(dense_memory_of(each)) for each in inputs)
        if is_rounded and name in PERIODIC:
            raise RoundedAngle(name)
        taken.add(name)
        for each in autograd.tensors_in(result := operator()):
            is_short = each.dtype in (torch.float16, torch.bfloat16)
            rounded[dense_memory_of(each)] = is_short or (is_rounded and each.is_floating_point())
        return result

    if written or audited.has_angles:
        mode = dispatch.OperatorMode(lambda name: True, lambda name: False, note)
        mode.start()
        try:
            with trace.active():
                run()
        finally:
            mode.stop()
    ran = trace.users_lines()
    # Only a call of a new shape is watched for other lines, and a branch within a line is not seen at all.
    _refuse({line: name for line, name in written.items() if (name not in taken if line in ran else audited.no_graph)})
    if audited.has_angles:
        _refuse(dict.fromkeys(audited.trace.users_lines() - ran, ""))
    return not written.keys() <= ran


def on_the_way(roots: Iterable[Any]) -> set[str]:
    """In a gradient's hook: the periodic functions between its tensor and the backward pass's ``roots``.

    An empty name stands for a node that may hide one.
    """
    goal, found = autograd.running_node(), set()
    pending: list[tuple[Any, str | None]] = [(getattr(each, "grad_fn", None), None) for each in roots]
    seen = set()
    while pending:
        node, last = state = pending.pop()
        if node is goal and last is not None:
            found.add(last)
        elif not (node is None or node is goal or state in seen):
            seen.add(state)
            name = node.name().partition("Backward")[0].lower()
            last = name if name in PERIODIC else last or "" if modes.is_python_node(node) else last
            pending += ((each, last) for each, _ in node.next_functions)
    return found


def check_outside(module: torch.nn.Module, later: set[str], running: list[FrameType]) -> None:
    """Raise ``RoundedAngle`` if a call's outputs become one. ``later`` is from ``on_the_way``.

    Where gradients leave that open, and for a part of a model, any sine counts that the ``running`` code can reach.
    """
    if name := max(later, default=""):
        raise RoundedAngle(name)
    if (later or any(each.f_code.co_name == "forward" for each in running)) and (written := _written({}, running)):
        inside = _written({"": module})
        _refuse({line: name for line, name in written.items() if line not in inside})
