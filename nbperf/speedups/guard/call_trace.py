"""Which lines of Python one call runs outside torch, and whether it does anything but compute."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import inspect
import re
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from nbperf._compat import autograd, dynamo, triton
from nbperf._compat.dynamo import untraced
from nbperf.observe.usercode import Place, frames, is_generated, is_ours, is_user_file, place_in

#: The parts of torch that only compute. What they read is in the modules, optimizers and tensors that they are given.
_COMPUTING = re.compile(
    r"torch\.($|_|utils\.(_|checkpoint|weak)|jit\._(script|trace|recursive)|distributed\.(?!checkpoint)"
    r"|(cuda|xpu|mps)\.(?!random)|(nn|optim|autograd|amp|cpu|backends|functional|overrides|distributions|linalg|fft|special|signal|func|compiler"
    r"|library|fx|sparse|nested|masked|storage|accelerator|ao|testing|torch_version|onnx\.(_|$)|jit\.$)\.?)"
)
_DECORATORS = ("torch._compile", "torch._dynamo.eval_frame", "torch.utils._contextlib")
#: Like Python's own library, these are watched only where watched code calls them.
_HELPERS = {*sys.stdlib_module_names, "triton", "sympy", "mpmath", "typing_extensions", "opt_einsum", "optree"}
#: Native functions with no effect, and a result that depends on their arguments alone.
_PURE_FUNCTION = re.compile(
    r"(c?math|_operator|itertools|_functools|_collections|_abc|_bisect|_heapq|_typing|_struct|_sre|_weakref|_imp)\..*"
    r"|builtins\.(?!(print|input|open|exec|eval|globals|breakpoint)$).*|posix\.fspath|_thread\.get_ident"
    r"|sys\.(_getframe\w*|exc_info|intern|getrecursionlimit)|torch\b(?!.*(seed|set_state|save|write|from_file)).*"
    r"|_*triton_launcher\.launch"
    r"|numpy\.(?!random|.*(file|dump|load)).*|(re\.(Pattern|Match)|_thread\.\w+|_contextvars\.\w+|collections\.\w+)\..*"
)
#: What a caller that ``stops_at_effects`` hides or puts back.
_UNDONE = re.compile(r"builtins\.print|_random\.|numpy\.random|time\.|_warnings\.|torch\.(cuda\.)?random\.")
#: What a trace makes of a function.
_UNWATCHED, _WATCHED, _HELPER, _EFFECT, _IMPORT, _COMPILER = range(6)
_CHANGES_NO_VALUE = ("LOAD_FAST", "STORE_FAST", "DELETE_FAST")


@functools.lru_cache(maxsize=16384)
def _role(filename: str, function: str, module: str | None) -> int:
    if function in ("_find_and_load", "_find_spec"):
        return _IMPORT
    if is_ours(filename) or is_generated(filename):
        return _UNWATCHED
    if module == "torch._dynamo.eval_frame":
        return _COMPILER
    if (package := str(module).partition(".")[0]) == "torch":
        return _UNWATCHED if _COMPUTING.match(f"{module}.") else _EFFECT
    return _HELPER if package in _HELPERS else _WATCHED


def native_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        return f"{function.__module__ or getattr(owner, '__name__', 'torch')}.{function.__name__}"
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    defined = ((each, vars(each).get(function.__name__)) for each in kinds)
    kind = next((each for each, value in defined if value and not inspect.isfunction(value)), type(owner))
    return f"{kind.__module__}.{kind.__name__}.{function.__name__}"


@functools.lru_cache(maxsize=4096)
def is_pure(name: str) -> bool:
    # A method of a built-in class. Many an extension's class claims that module too.
    if name.startswith("builtins.") and name.count(".") == 2:
        kind = name.split(".")[1]
        return kind in ("generator", "mappingproxy", "function", "dict_keys") or hasattr(sys.modules["builtins"], kind)
    return bool(_PURE_FUNCTION.fullmatch(name))


@functools.lru_cache(maxsize=4096)
def _names_by_line(code: types.CodeType) -> dict[int, list[tuple[str, bool]]]:
    """Each name and each string that could be one, with whether it is a global's."""
    found, starts, line = collections.defaultdict(list), dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in dis.get_instructions(code):
        line = starts.get(each.offset) or line
        if (
            isinstance(each.argval, str)
            and each.argval.isidentifier()
            and not each.opname.startswith(_CHANGES_NO_VALUE)
        ):
            found[line].append((each.argval, each.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))))
    return found


class Strayed(BaseException):
    """A call was about to do something that an earlier one did not. The user's ``except Exception`` lets it pass."""


class CallTrace:
    """``effect`` names the first call that a replay could not stand in for, such as ``print`` or reading a clock.

    With ``within``, ``Strayed`` is raised before such a call, and before a line of the user's that did not run there.
    With ``stops_at_effects``, it is raised before such a call unless that only prints, draws or reads a clock.
    """

    def __init__(self, within: CallTrace | None = None, *, stops_at_effects: bool = False) -> None:
        self._within, self._stops_at_effects = within, stops_at_effects
        #: For each watched function that ran, its globals and the lines that ran.
        self.lines: dict[types.CodeType, tuple[dict[str, Any], set[int]]] = {}
        self.effect = ""
        self.place: Place | None = None
        #: Whether some of the call was compiled, and so ran lines that were not seen.
        self.compiled = False
        #: Whether some of those lines ran inside a backward pass.
        self.in_backward = False
        #: For top-level code, the globals that it uses as a function would its variables, and that need no guard.
        self.variables: dict[types.CodeType, set[str]] = {}
        #: The objects and classes whose methods ran, for as long as they live. Not those that the call itself made.
        self.subjects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._importing = False
        self._watched: set[types.FrameType] = set()

    @staticmethod
    def is_possible() -> bool:
        """Not under a profiler, which could not be put back afterwards."""
        return sys.getprofile() is None

    def names(self, code: types.CodeType, *, only_globals: bool = False) -> set[str]:
        """Those on the lines that ran."""
        by_line = _names_by_line(code)
        found = (pair for line in self.lines[code][1] for pair in by_line.get(line, ()))
        own = self.variables.get(code, ())
        return {name for name, is_global in found if (name not in own if is_global else not only_globals)}

    def users_lines(self) -> set[tuple[types.CodeType, int]]:
        users = ((code, ran) for code, (_, ran) in self.lines.items() if is_user_file(code.co_filename))
        return {(code, line) for code, ran in users for line in ran}

    @property
    def has_passed_over_lines(self) -> bool:
        """In the user's functions that ran."""
        ran = self.users_lines()
        lines = ((code, line) for code in {code for code, _ in ran} for _, line in dis.findlinestarts(code))
        return any(line and line > code.co_firstlineno and (code, line) not in ran for code, line in lines)

    def imports(self, code: types.CodeType) -> list[types.ModuleType]:
        """The modules that a function's own ``import`` statements may have given it."""
        names = tuple(f".{each.argval}" for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
        return [module for name, module in list(sys.modules.items()) if f".{name}".endswith(names)] if names else []

    def covers(self, other: CallTrace) -> bool:
        """Whether another call ran no line that this one did not."""
        return all(code in self.lines and lines <= self.lines[code][1] for code, (_, lines) in other.lines.items())

    def include(self, other: CallTrace) -> None:
        """Add the lines that another call ran."""
        for code, (names, lines) in other.lines.items():
            self.lines.setdefault(code, (names, set()))[1].update(lines)
        self.subjects.update(other.subjects)

    def forget(self, lines: set[tuple[types.CodeType, int]]) -> None:
        for code, line in lines:
            self.lines[code][1].discard(line)

    def _note_effect(self, name: str, frame: types.FrameType) -> None:
        if self._within is not None or (self._stops_at_effects and not _UNDONE.match(name)):
            raise Strayed
        if not self.effect:
            self.effect = name.removeprefix("builtins.").replace("posix.", "os.")
            self.place = place_in((each, each.f_lineno) for each in frames(frame))

    @untraced
    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        role = _role(code.co_filename, code.co_name, frame.f_globals.get("__name__"))
        if role == _UNWATCHED or self._importing:
            return None
        if role == _IMPORT:  # It has its effects only once.
            self._importing = True
            return self._on_import
        if role == _COMPILER:
            self.compiled |= dynamo.is_compile_entry(frame)
            return None
        if role == _EFFECT:
            callers = (each for each in frames(frame.f_back) if each.f_globals.get("__name__") not in _DECORATORS)
            if next(callers, None) in self._watched:
                self._note_effect(f"{frame.f_globals['__name__']}.{code.co_name}", frame)
            return None
        if (role == _HELPER and frame.f_back not in self._watched) or triton.is_launcher(code):
            return None
        self._watched.add(frame)
        self.in_backward |= autograd.running_sequence_nr() is not None
        if role == _WATCHED and code.co_argcount and code.co_varnames[0] in ("self", "cls"):
            with contextlib.suppress(KeyError, TypeError):
                self._note_subject(frame.f_locals[code.co_varnames[0]], code.co_name)
        self.lines.setdefault(code, (frame.f_globals, set()))
        return self._on_line

    def _note_subject(self, subject: object, method: str) -> None:
        if method in ("__init__", "__post_init__"):
            self._made[id(subject)] = subject
            self.subjects.pop(id(subject), None)
        elif id(subject) not in self._made:
            self.subjects[id(subject)] = subject

    @untraced
    def _on_import(self, frame: types.FrameType, event: str, arg: object) -> Any:
        self._importing = event != "return"
        return self._on_import

    @untraced
    def _on_line(self, frame: types.FrameType, event: str, arg: object) -> Any:
        if event == "return":
            self._watched.discard(frame)
        code = frame.f_code
        if self._within is not None and event == "line" and is_user_file(code.co_filename):  # noqa: SIM102
            if frame.f_lineno not in self._within.lines.get(code, ((), ()))[1]:
                raise Strayed
        self.lines[code][1].add(frame.f_lineno)
        return self._on_line

    @untraced
    def _on_native_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call" and frame in self._watched and not is_pure(name := native_name(function)):
            self._note_effect(name, frame)

    def listen(self, on: bool) -> None:
        sys.setprofile(self._on_native_call if on else None)
        sys.settrace(self._on_call if on else None)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The backward pass runs on this thread meanwhile, so that its hooks are seen."""
        debugger, collects = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # The finalizers that it runs are no part of the call.
            with torch.autograd.set_multithreading_enabled(False):
                self.listen(True)
                yield
        finally:
            self.listen(False)
            sys.settrace(debugger)
            self._watched.clear()
            if collects:
                gc.enable()
