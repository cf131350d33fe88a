"""Following values that have been rounded to 16 bits, to see whether they become angles.

In bfloat16 a time step of 900 is off by up to 2, and so is its sine. A check on the first steps cannot show that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from nbperf._compat import autograd, dispatch
from nbperf._compat.autograd import dense_memory_of
from nbperf.observe.usercode import is_user_class, names_in

#: Their result keeps only the last digits of a large argument.
PERIODIC = {name + end for name in ("sin", "cos", "tan", "polar", "remainder", "fmod", "frac") for end in ("", "_")}


class RoundedAngle(Exception):
    """Why a call cannot run in 16 bits."""


def may_take_one(module: torch.nn.Module) -> bool:
    """By the names in the user's methods, for a module that runs as it is while its children do not."""
    kinds = filter(is_user_class, type(module).__mro__)
    methods = (each for kind in kinds for name, each in vars(kind).items() if name != "__init__")
    methods = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    return any(PERIODIC & names_in(each.__code__) for each in methods if inspect.isfunction(each))


def check(run: Callable[[], Any]) -> None:
    """Make a call, and raise ``RoundedAngle`` if it takes one."""
    rounded: dict[int, bool] = {}

    def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], operator: Callable[[], Any]) -> Any:
        inputs = [] if name.endswith("_like") or name.startswith("new_") else autograd.tensors_in((args, kwargs))
        is_rounded = any(rounded.get(dense_memory_of(each)) for each in inputs)
        if is_rounded and name in PERIODIC:
            raise RoundedAngle(f"it would round what goes into `{name}`, which harms once that is large")
        for each in autograd.tensors_in(result := operator()):
            is_short = each.dtype in (torch.float16, torch.bfloat16)
            rounded[dense_memory_of(each)] = is_short or (is_rounded and each.is_floating_point())
        return result

    mode = dispatch.OperatorMode(lambda name: True, lambda name: False, note)
    mode.start()
    try:
        run()
    finally:
        mode.stop()
