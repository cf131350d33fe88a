"""Living beside ``torch.compile``: staying out of its traces, and knowing when it works."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch

# Both remember Module.__call__ when first imported, so that has to happen before nbperf replaces it.
import torch._dynamo
import torch.fx
from torch._C._dynamo import eval_frame
from torch._dynamo.eval_frame import OptimizedModule

from nbperf._compat.patching import Patches

F = TypeVar("F", bound=Callable[..., Any])
_SKIP, _DEFAULT = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT

#: Where ``torch.compile(module)`` stores the module's bound ``__call__`` for good.
CAPTURE_CALL = (OptimizedModule, "_initialize")


def untraced(function: F) -> F:
    """Keep Dynamo off a function and all it calls. Unlike ``torch.compiler.disable``, this costs nothing per call."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    function._torchdynamo_disable = True
    return function


def transparent(function: F) -> F:
    """Keep Dynamo off a wrapper, but let it compile what the wrapper calls."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _DEFAULT))
    return function


@contextlib.contextmanager
def compile_callbacks(start: Callable[..., None], end: Callable[..., None]) -> Iterator[None]:
    """Call ``start`` and ``end`` around each trace, lazily compiled backward and CUDA graph recording."""
    handler = torch._dynamo.callback_handler
    handler.register_start_callback(start)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        # torch._dynamo.reset() in the user's cell has removed them already.
        with contextlib.suppress(ValueError):
            handler.remove_start_callback(start)
        with contextlib.suppress(ValueError):
            handler.remove_end_callback(end)


def in_compiled_call() -> bool:
    return eval_frame.get_eval_frame_callback() not in (None, False)


def is_compile_entry(frame: FrameType) -> bool:
    """Whether the frames inside this one may be Dynamo's rewritten code."""
    return frame.f_code.co_filename == torch._dynamo.eval_frame.__file__ and frame.f_code.co_name == "compile_wrapper"


def under_compile_entry() -> bool:
    """Whether the caller runs inside something that the user has compiled."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_compile_entry(frame):
        frame = frame.f_back
    return frame is not None


def uncompiled(target: Any) -> Any:
    """The module or function behind what ``torch.compile`` returned. Anything else comes back as it is."""
    while isinstance(target, OptimizedModule):
        target = target._orig_mod
    if isinstance(target, torch.nn.Module):
        return target
    return getattr(target, "__dict__", {}).get("_torchdynamo_orig_callable", target)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the user compiled this module, its ``forward`` or any part of it."""
    return any(
        isinstance(part, OptimizedModule)
        or part._compiled_call_impl is not None
        or hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable")
        for part in module.modules()
    )


def set_aside_own_compile(module: torch.nn.Module, patches: Patches) -> None:
    """Undo ``module.compile()`` for as long as the patches hold."""
    for each in (module, uncompiled(module)):
        if each._compiled_call_impl is not None:
            patches.set(vars(each), "_compiled_call_impl", None)


def remove_globals(namespace: dict[str, Any], keep: set[str]) -> None:
    """Remove the names that tracing has left, once the code that used them is gone."""
    for name in [name for name in namespace if is_dynamo_global(name) and name not in keep]:
        del namespace[name]


def plain_layer_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_dynamo_global(name: str) -> bool:
    """Whether Dynamo put this name among a traced function's globals, where its compiled code looks for it."""
    head, _, compile_id = name.rpartition("_c")
    by_id = compile_id.isdigit() and len(head.rpartition("_")[2]) > 6 and head.rpartition("_")[2].isdigit()
    return by_id or (name.startswith("__") and not name.endswith("__"))


def guard_failure_counts() -> dict[int, int]:
    return {id(code): len(failures) for code, failures in torch._dynamo.utils.guard_failures.items()}


def new_guard_failure(before: dict[int, int]) -> str:
    """Why Dynamo last recompiled, if it has since ``guard_failure_counts`` was called."""
    for code, failures in torch._dynamo.utils.guard_failures.items():
        if len(failures) > before.get(id(code), 0):
            return plain_guard(str(failures[before.get(id(code), 0)]))
    return ""


def plain_guard(reason: str) -> str:
    """A guard's failure without its compile id, comment and stack."""
    first = re.sub(r"^\W*\d+/\d+(_\d+)?: ", "", reason.strip().partition("\n")[0])
    return first.partition("  #")[0].strip().removesuffix('",')[:200]
