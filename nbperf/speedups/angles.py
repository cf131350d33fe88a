"""Following values that have been rounded to 16 bits, to see whether they become angles.

In bfloat16 a time step of 900 is off by up to 2, and so is its sine. A check on the first steps cannot show that.
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

import torch

from nbperf._compat import autograd, dispatch, modes
from nbperf._compat.autograd import dense_memory_of
from nbperf.observe.reachable_code import ReachableCode, names_read
from nbperf.observe.usercode import Place
from nbperf.speedups.graphs.module_audit import PERIODIC, Audited
from nbperf.speedups.guard.call_trace import CallTrace

#: Their functions take no tensor.
_NO_TENSORS = ("math", "np", "numpy")

#: A line of code that names a periodic function, and that function.
Written = dict[tuple[CodeType, int], str]


class RoundedAngle(Exception):
    """Why a call cannot run with fewer digits. ``place`` is for a line that is not running."""

    def __init__(self, function: str, place: Place | None = None, *, is_sure: bool = True) -> None:
        verb, what = "would" if is_sure else "might", f"what goes into `{function}`" if function else "an angle"
        super().__init__(f"it {verb} round {what}, which harms once that is large")
        self.place = place


def _written(reachable: ReachableCode) -> Written:
    """Not ``math.cos``, nor a table or a layer that is named ``cos``."""

    def is_one(code: CodeType, line: int, owner: object, name: str) -> bool:
        if owner in (None, "self"):
            return any(each is getattr(torch, name, None) for each in reachable.natives)
        return owner == "torch" or (
            owner not in _NO_TENSORS and f".{name}(" in linecache.getline(code.co_filename, line)
        )

    named = ((code, *each) for code in reachable.codes for each in names_read(code) if each[2] in PERIODIC)
    return {(code, line): name for code, line, owner, name in named if is_one(code, line, owner, name)}


def _refuse(lines: Written) -> None:
    if lines:
        code, line = min(lines, key=lambda each: (each[0].co_filename, each[1]))
        raise RoundedAngle(lines[code, line], (code.co_filename, line, code.co_name), is_sure=False)


def check_inside(module: torch.nn.Module, run: Callable[[], Any], audited: Audited) -> bool:
    """Raise ``RoundedAngle`` if a call takes one, or if another call could do so unseen.

    Returns whether the module has a sine on a line that another shape may lead to.
    """
    written, trace = _written(ReachableCode(module)), CallTrace(within=audited.trace)
    rounded: dict[int, bool] = {}
    taken: set[str] = set()

    def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], operator: Callable[[], Any]) -> Any:
        inputs = [] if dispatch.reads_no_values(name) else autograd.tensors_in((args, kwargs))
        is_rounded = any(rounded.get(dense_memory_of(each)) for each in inputs)
        if is_rounded and name in PERIODIC:
            raise RoundedAngle(name)
        taken.add(name)
        for each in autograd.tensors_in(result := operator()):
            is_short = each.dtype in (torch.float16, torch.bfloat16)
            rounded[dense_memory_of(each)] = is_short or (is_rounded and each.is_floating_point())
        return result

    if written or audited.has_angles:
        with dispatch.watching(note), trace.active():
            run()
    ran = trace.users_lines()
    # Only a call of a new shape is watched for other lines, and a branch within a line is not seen at all.
    _refuse({line: name for line, name in written.items() if (name not in taken if line in ran else audited.no_graph)})
    if audited.has_angles:
        _refuse(dict.fromkeys(audited.trace.users_lines() - ran, ""))
    return not written.keys() <= ran


def on_the_way(roots: Iterable[Any], is_goal: Callable[[Any], bool]) -> set[str]:
    """The periodic functions in the autograd graph from these nodes to those.

    An empty name stands for a node that may hide one.
    """
    pending: list[tuple[Any, str | None]] = [(each, None) for each in roots]
    found, seen = set(), set()
    while pending:
        node, last = state = pending.pop()
        if node is None or state in seen:
            continue
        seen.add(state)
        if is_goal(node):
            found.add(last)
        else:
            name = autograd.operator_of(node)
            last = name if name in PERIODIC else last or "" if modes.is_python_node(node) else last
            pending += ((each, last) for each, _ in node.next_functions)
    return {each for each in found if each is not None}


def check_outside(module: torch.nn.Module, later: set[str], running: list[FrameType]) -> None:
    """Raise ``RoundedAngle`` if a call's outputs become one. ``later`` is from ``on_the_way``.

    Where gradients leave that open, and for a part of a model, any sine counts that the ``running`` code can reach.
    """
    if name := max(later, default=""):
        raise RoundedAngle(name)
    is_open = later or any(each.f_code.co_name == "forward" for each in running)
    if is_open and (written := _written(ReachableCode(running=running))):
        inside = _written(ReachableCode(module))
        _refuse({line: name for line, name in written.items() if line not in inside})
