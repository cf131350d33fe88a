"""Telling the user's code from a library's, and naming places in it."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import Any

from nbperf.report.findings import Where

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)
#: Code that uses one of these can reach a variable by a string.
_BY_TEXT = {"get_ipython", "eval", "exec", "globals"}
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|^<(frozen|string|attrs)")
_GENERATED = re.compile(r"torchinductor|^<(eval_with_key|aot|.* generated )")
#: Those of a frame, a variable and an argument. With more, `locals()`, `eval` or a debugger is using the dict.
_OWN_REFERENCES = 3
#: A shell command or a line magic, and its indentation.
IPYTHON_LINE = re.compile(r"^([ \t]*)((?:[\w, ]+=\s*)?[!%].*)$", re.MULTILINE)
_NOTEBOOK = re.compile(r"<ipython-input|ipykernel_\d+|ipython-input-\d+")


#: A file, a line and a function.
Place = tuple[str, int, str]


def is_generated(filename: str) -> bool:
    """Whether torch's compiler has written it."""
    return bool(_GENERATED.search(filename))


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> frozenset[str]:
    """The packages and modules that an installer has put there."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names.update(re.findall(r"^[^/,]+", record.read_text(encoding="utf-8", errors="replace"), re.M))
    return frozenset(names)


def _is_installed(filename: str) -> bool:
    """``pip install --target``, common on clusters, puts libraries in a folder of any name."""
    folders = (os.path.join(os.path.abspath(each), "") for each in sys.path if isinstance(each, str))
    return any(
        filename.startswith(folder) and filename[len(folder) :].partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
    )


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    known = is_ours(filename) or filename.startswith(_STANDARD) or _LIBRARY.search(filename) or is_generated(filename)
    return not (known or _is_installed(filename))


def is_notebook_file(filename: str) -> bool:
    return bool(_NOTEBOOK.search(filename))


def is_user_class(kind: type) -> bool:
    module = getattr(kind, "__module__", None) or ""
    if module == "__main__" or module not in sys.modules:
        return True
    filename = getattr(sys.modules[module], "__file__", None)
    return filename is not None and is_user_file(filename)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Its local ones. Before Python 3.13, asking for them leaves a copy in the frame that would keep them alive."""
    found, code = dict(own := frame.f_locals), frame.f_code
    is_copy = type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # After a tracer's function, Python writes that copy back.
    if is_copy and not (frame.f_trace or sys.getprofile()) and sys.getrefcount(own) <= _OWN_REFERENCES:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:  # What `exec` has made lives only there.
            own.pop(name, None)
    return found


def place_in(stack: Iterable[tuple[FrameType, int]]) -> Place | None:
    """The first of the user's own frames, each given with its line."""
    own = ((frame.f_code, line) for frame, line in stack if is_user_file(frame.f_code.co_filename))
    return next(((code.co_filename, line, code.co_name) for code, line in own), None)


def without_our_frames(traceback: TracebackType | None, *, anywhere: bool = False) -> TracebackType | None:
    """An error in the user's code gets the traceback that it has without nbperf. One of ours keeps its own.

    ``anywhere`` is for code that nbperf has not started itself.
    """
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    codes = [entry.tb_frame.f_code for entry in entries]
    starts = (index for index, code in enumerate(codes) if is_ours(code.co_filename) and code.co_name == "_run")
    first = 0 if anywhere else next(starts, None)
    if first is None:
        return entries[0] if entries else None
    for entry in reversed(entries[first:]):
        is_plumbing = traceback is not None and entry.tb_frame.f_code.co_name == "run_until_complete"
        if not (is_plumbing or is_ours(entry.tb_frame.f_code.co_filename)):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


@functools.lru_cache(maxsize=1024)
def span_at(code: Any, offset: int) -> tuple[int | None, ...] | None:
    """An instruction's first and last line, and first and last column. Python 3.10 does not know them."""
    spans = code.co_positions() if hasattr(code, "co_positions") else ()
    return next(itertools.islice(spans, offset // 2, None), None)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions, classes and comprehensions written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """Every global and attribute name that the code may use, also through ``eval`` or a line magic."""
    codes = list(nested_code(code))
    names = {name for each in codes for name in each.co_names}
    if names & _BY_TEXT:
        texts = [text for each in codes for text in each.co_consts if isinstance(text, str)]
        names.update(re.findall(r"[^\W\d]\w*", " ".join(texts)))
    return names


def globals_in(code: CodeType) -> set[str]:
    """``names_in``, without those that are only ever attributes, as ``loss`` is in ``output.loss``."""
    used = (each for inner in nested_code(code) for each in dis.get_instructions(inner))
    names = {each.argval for each in used if each.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))}
    return names_in(code) if names & _BY_TEXT or "get_ipython" in code.co_names else names


@functools.lru_cache(maxsize=4096)
def attributes_in(code: CodeType) -> frozenset[str]:
    """The names that the code reads as attributes."""
    used = (each for inner in nested_code(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in used if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))


def file_label(filename: str, function: str = "") -> str:
    """A short name for a file. Notebook cells have none that the user would know, so the function stands in."""
    if is_notebook_file(filename):
        return f"{function}()" if function and not function.startswith("<") else "another cell"
    return os.path.basename(filename)


def locate(filename: str, line: int, function: str = "", *, cell: str = "") -> Where:
    """A source line with its text. ``cell`` is the file name of the cell under study, which needs no label."""
    label = "" if filename == cell else file_label(filename, function)
    return Where(file=label, line=line, text=linecache.getline(filename, line).strip()[:200])


def parse_cell(source: str) -> ast.Module:
    """A new tree, without IPython's own lines. It is empty where the source is not Python."""
    for text in (source, IPYTHON_LINE.sub(r"\1pass", source)):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(text)
    return ast.Module([], [])


_shared_tree = functools.lru_cache(maxsize=16)(parse_cell)


def tree_of(filename: str) -> ast.Module:
    """A file or a cell, without IPython's own lines. It is shared, so leave it as it is."""
    return _shared_tree("".join(linecache.getlines(filename)))


def statement_at(filename: str, line: int) -> ast.stmt | None:
    """The innermost one."""
    found, node = None, tree_of(filename)
    pending: list[ast.AST] = [node]
    while pending:
        for child in ast.iter_child_nodes(pending.pop()):
            if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
                found, pending = child, [child]
            elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
                pending.append(child)
    return found


def name_in_scope(obj: object) -> str:
    """What the user's running code calls an object, or nothing."""
    for frame in frames(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            scope = {name: each for name, each in {**frame.f_globals, **variables_of(frame)}.items() if name[0] != "_"}
            own = getattr(scope.pop("self", None), "__dict__", {})
            scope |= {f"self.{name}": each for name, each in {**own, **own.get("_modules", {})}.items()}
            if found := next((name for name, each in scope.items() if each is obj), ""):
                return found
    return ""


def place_of(error: BaseException) -> Place | None:
    """The innermost line of the user's that an error has passed through."""
    return place_in(reversed(list(traceback.walk_tb(error.__traceback__))))
