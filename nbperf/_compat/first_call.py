"""Hearing of the first call of any module, for less than it takes to replace ``Module.__call__``.

Python passes a change of that method on to each subclass, of which the frameworks have a thousand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from nbperf._compat.dynamo import caller, untraced
from nbperf._compat.patching import Patches


def before_first_call(patches: Patches, counts: Callable[[], bool], prepare: Callable[[], None]) -> None:
    """Run ``prepare`` at the first call that ``counts``, and then make that call through ``Module.__call__``."""
    original, outer = Module._call_impl, Module._wrapped_call_impl

    class Waiting:
        @untraced
        def __get__(self, module: Module | None, owner: type | None = None) -> Any:
            # torch.fx replaces that method while it traces, and would undo our change with its own.
            if module is None or caller().f_code is not outer.__code__ or Module.__call__ is not outer or not counts():
                return original.__get__(module, owner)
            patches.set(Module, "_call_impl", original)
            prepare()
            return vars(Module)["__call__"].__get__(module, owner)

    patches.set(Module, "_call_impl", Waiting())
