"""Seeing every ATen operator, after autocast and in backward too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils import _python_dispatch

from nbperf._compat.dynamo import untraced

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
#: Whether a mode can leave compiled code compiled, and see the operators that it calls.
SEES_COMPILED_CODE = hasattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals")
#: Receives an operator's name, its arguments and a function that runs it, and returns that function's result.
Handler = Callable[[str, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def any_mode_active() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def is_composite(operator: Any) -> bool:
    """Without autograd, as under inference_mode, `linear`, `reshape` and their kind arrive whole."""
    return bool(operator.has_kernel_for_dispatch_key(_COMPOSITE))


def unobserved() -> AbstractContextManager[object]:
    return _python_dispatch._disable_current_modes()


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Hands the operators in ``wanted`` to a handler, and runs all others as they are."""

    supports_higher_order_operators = True

    def __init__(self, wanted: Callable[[str], bool], composite: Callable[[str], bool], handler: Handler) -> None:
        super().__init__()
        self._wanted, self._composite, self._handler = wanted, composite, handler
        self._entered = self.listening = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.listening and isinstance(func, torch._ops.OpOverload):
            name = func._opname
            if self._composite(name) and is_composite(func):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if self._wanted(name) and func.namespace == "aten":
                return self._handler(name, args, kwargs, lambda: func(*args, **kwargs))
        return func(*args, **kwargs)

    def start(self) -> None:
        self.__enter__()
        self._entered = self.listening = True

    def stop(self) -> None:
        """Modes are a stack. Under one of the user's, this only falls silent, and is to be stopped again later."""
        self.listening = False
        if self._entered and _python_dispatch._get_current_dispatch_mode() is self:
            self._entered = False
            self.__exit__(None, None, None)


def reads_no_values(name: str) -> bool:
    """Whether an operator takes only the shape and the type of its input."""
    return name.endswith("_like") or name.startswith("new_")


@contextmanager
def watching(handler: Handler) -> Iterator[None]:
    """Hand it every operator, as it arrives."""
    mode = OperatorMode(lambda name: True, lambda name: False, handler)
    mode.start()
    try:
        yield
    finally:
        mode.stop()


class WriteMode(_python_dispatch.TorchDispatchMode):
    """Shows ``check`` each argument that an operator is about to change in place."""

    supports_higher_order_operators = True

    def __init__(self, check: Callable[[Any], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            for index, each in enumerate(func._schema.arguments):
                if each.alias_info is not None and each.alias_info.is_write:
                    self._check(args[index] if index < len(args) else (kwargs or {}).get(each.name))
        return func(*args, **(kwargs or {}))


class ArgumentMode(_python_dispatch.TorchDispatchMode):
    """Hands ``handler`` each wanted operator's name, the operator, and its arguments by name."""

    supports_higher_order_operators = True

    def __init__(self, wanted: Callable[[str], bool], handler: Callable[[str, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._wanted, self._handler = wanted, handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (isinstance(func, torch._ops.OpOverload) and func.namespace == "aten" and self._wanted(func._opname)):
            return func(*args, **(kwargs or {}))
        names = [each.name for each in func._schema.arguments][: len(args)]

        def call(**given: Any) -> Any:
            positional = [given.pop(name) for name in names]
            return func(*positional, **given)

        return self._handler(func._opname, call, dict(zip(names, args, strict=True)) | (kwargs or {}))


class EveryOperator(_python_dispatch.TorchDispatchMode):
    """Hands ``handler`` each operator with its arguments."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})
