"""Following values that have been rounded to 16 bits, to see whether they become angles.

In bfloat16 a time step of 900 is off by up to 2, and so is its sine. A check on the first steps cannot show that.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import autograd, dispatch, modes
from nbperf._compat.autograd import dense_memory_of
from nbperf.observe.reach import is_user_function, reach
from nbperf.observe.usercode import Place, nested_code
from nbperf.observe.workload import Workload
from nbperf.speedups.guard.call_trace import CallTrace

#: Their result keeps only the last digits of a large argument.
PERIODIC = {name + end for name in ("sin", "cos", "tan", "polar", "remainder", "fmod", "frac") for end in ("", "_")}
#: ``math.cos`` takes no tensor, and ``self.cos`` is a table.
_NO_TENSORS = ("math", "np", "numpy", "self")
_CALLED_UNNAMED = {"forward", "__call__"}
_DATA = (Dataset, DataLoader, torch.optim.Optimizer)

#: A line of code that names a periodic function, and that function.
Written = dict[tuple[CodeType, int], str]


class RoundedAngle(Exception):
    """Why a call cannot run with fewer digits. ``place`` is for a line that is not running."""

    def __init__(self, function: str, place: Place | None = None, *, is_sure: bool = True) -> None:
        verb, what = "would" if is_sure else "might", f"what goes into `{function}`" if function else "an angle"
        super().__init__(f"it {verb} round {what}, which harms once that is large")
        self.place = place


@functools.lru_cache(maxsize=4096)
def _written_in(code: CodeType) -> Written:
    found, starts, line = {}, dict(dis.findlinestarts(code)), code.co_firstlineno
    for before, each in itertools.pairwise(dis.get_instructions(code) if PERIODIC & {*code.co_names} else ()):
        line = starts.get(each.offset) or line
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in PERIODIC and before.argval not in _NO_TENSORS:
            found[code, line] = each.argval
    return found


def _written(running: Iterable[CodeType], roots: Mapping[str, object]) -> Written:
    """In that code, and in the user's functions that it can lead to from ``roots``. A method has to be named."""

    def is_unnamed(obj: object) -> bool:
        is_method = is_user_function(obj) and "." in obj.__qualname__.rpartition(">.")[2]
        return is_method and obj.__name__ not in words  # type: ignore[attr-defined]

    codes = {each for code in running for each in nested_code(code) if each is code or each.co_name[0] == "<"}
    words: set[str] = set()
    while words != (words := _CALLED_UNNAMED.union(*(each.co_names for each in codes)) - {"__init__"}):
        found = reach(roots, words, skip=is_unnamed, descend=lambda obj: not issubclass(type(obj), _DATA))
        codes.update(each for _, obj, _ in found if is_user_function(obj) for each in nested_code(obj.__code__))
    return {line: name for code in codes for line, name in _written_in(code).items()}


def _refuse(lines: Written) -> None:
    for (code, line), name in sorted(lines.items(), key=lambda item: (item[0][0].co_filename, item[0][1])):
        raise RoundedAngle(name, (code.co_filename, line, code.co_name), is_sure=False)


def check_inside(module: torch.nn.Module, run: Callable[[], Any], within: CallTrace, takes_one: bool) -> None:
    """Raise ``RoundedAngle`` if a call takes one, or if the module has a sine that this call does not show.

    ``takes_one`` says whether the calls of ``within`` may have taken any.
    """
    written, trace = _written((), {"": module}), CallTrace(within=within)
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

    if written or takes_one:
        mode = dispatch.OperatorMode(lambda name: True, lambda name: False, note)
        mode.start()
        try:
            with trace.active():
                run()
        finally:
            mode.stop()
    ran = trace.users_lines()
    _refuse({line: name for line, name in written.items() if line not in ran or name not in taken})
    if takes_one:
        _refuse(dict.fromkeys(within.users_lines() - ran, ""))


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
    if later or any(each.f_code.co_name == "forward" for each in running):
        roots: dict[str, object] = {}
        for number, frame in enumerate(running):
            roots |= {f"{number}.{name}": each for name, each in Workload.of_frame(frame).roots().items()}
        if written := _written((each.f_code for each in running), roots):
            inside = _written((), {"": module})
            _refuse({line: name for line, name in written.items() if line not in inside})
