"""How many passes the loops around a running step will make, where their source shows that."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from nbperf.observe.frameworks import Passes
from nbperf.observe.usercode import span_at, tree_of, variables_of

_SAME_LENGTH = {"enumerate", "tqdm", "reversed", "sorted", "list", "progress_bar", "track"}
_HARMLESS = {"len", "int", "float", "round", "math.ceil", "math.floor", "os.environ.get", "os.getenv"}
_DEEPEST_CALL = 3
#: The frames of expressions. The loops around those are another frame's.
_EXPRESSIONS = {"<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>", "<lambda>"}
_COMPREHENSIONS = (ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


def _tree(frame: FrameType) -> ast.AST:
    return tree_of(frame.f_code.co_filename)


def _blocks_around(node: ast.AST, line: int) -> list[ast.stmt]:
    """The statements that hold a line in its innermost function, outermost first."""
    found: list[ast.stmt] = []
    while True:
        inside = (each for each in _statements(node) if each.lineno <= line <= (each.end_lineno or 0))
        if (inner := next(inside, None)) is None:
            return found
        node = inner
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found = []
        else:
            found.append(inner)


def _clauses_around(frame: FrameType) -> Iterator[ast.comprehension]:
    """Each ``for`` of the comprehensions that are fetching or computing an item in this frame."""
    span: Any = span_at(frame.f_code, frame.f_lasti)
    fetches = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
    for node in _nodes_running(frame) if span and None not in span else ():
        if isinstance(node, _COMPREHENSIONS):
            part: Any = node if fetches else node.value if isinstance(node, ast.DictComp) else node.elt
            if (part.lineno, part.col_offset) <= span[::2] and span[1::2] <= (part.end_lineno, part.end_col_offset):
                yield from node.generators[: 1 if fetches else None]


def _nodes_running(frame: FrameType) -> list[ast.AST]:
    """Those of the frame's innermost statement."""
    return [node for block in _blocks_around(_tree(frame), frame.f_lineno)[-1:] for node in ast.walk(block)]


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    inside = [each for node in nodes for each in ast.walk(node)]
    return {
        each.id if isinstance(each, ast.Name) else each.arg for each in inside if isinstance(each, (ast.Name, ast.arg))
    }


def _items(clauses: set[ast.comprehension], frame: FrameType) -> int:
    """Over those clauses that are written in the frame's statement, which are taken out of the set."""
    nodes, total = _nodes_running(frame), 1
    # The frame has other variables of these names, or none.
    hidden = _names(each.target for each in nodes if isinstance(each, ast.comprehension))
    hidden |= _names(each.args for each in nodes if isinstance(each, ast.Lambda))
    for clause in clauses.intersection(nodes):
        clauses.remove(clause)
        with contextlib.suppress(Exception):
            total *= 1 if clause.ifs or hidden & _names([clause.iter]) else max(1, _length(clause.iter, frame))
    return total


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.stmt) else _statements(child)


def _may_end_early(node: ast.AST, in_inner_loop: bool = False) -> bool:
    inner = in_inner_loop or isinstance(node, (ast.For, ast.While))
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not in_inner_loop):
        return True
    return not isinstance(node, ast.FunctionDef) and any(_may_end_early(each, inner) for each in _statements(node))


@functools.lru_cache(maxsize=64)
def _returned(code: CodeType) -> ast.Return | None:
    """A function's ``return``, if it does nothing else."""
    outer = _statements(tree_of(code.co_filename))
    body = next(
        (each.body for each in outer if isinstance(each, ast.FunctionDef) and each.lineno == code.co_firstlineno), []
    )
    first = next(
        (each for each in body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))), None
    )
    return first if isinstance(first, ast.Return) else None


def _only_computes(node: ast.AST, names: dict[str, Any], depth: int = 0) -> bool:
    """Whether an expression calls nothing but arithmetic, and functions that only return such an expression."""
    for each in ast.walk(node):
        if isinstance(each, (ast.comprehension, ast.Starred, ast.NamedExpr, ast.Await)):
            return False
        if not isinstance(each, ast.Call) or (name := ast.unparse(each.func)) in _HARMLESS:
            continue
        if name in ("min", "max") and len(each.args) > 1:
            continue
        first, *rest = name.split(".")
        function = functools.reduce(lambda owner, part: vars(owner).get(part), rest, names.get(first))
        if type(function) is not FunctionType or depth == _DEEPEST_CALL or function.__closure__:
            return False
        returned = _returned(function.__code__)
        if returned is None or not _only_computes(returned, function.__globals__, depth + 1):
            return False
    return True


def _value(node: ast.expr, frame: FrameType) -> Any:
    """Evaluate an expression once more, if that can have no effect."""
    own = variables_of(frame)
    if not _only_computes(node, {**frame.f_globals, **own}):
        raise ValueError
    return eval(compile(ast.Expression(node), "<string>", "eval"), frame.f_globals, own)


def _length(node: ast.expr, frame: FrameType) -> int:
    name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    if not isinstance(node, ast.Call):
        return len(_value(node, frame))
    if name in ("range", "trange"):
        return len(range(*(_value(each, frame) for each in node.args)))
    if name == "zip":
        return min(_length(each, frame) for each in node.args)
    if name in _SAME_LENGTH:
        return _length(node.args[0], frame)
    raise ValueError


def outer_loop(stack: Sequence[FrameType]) -> Passes | None:
    """``stack`` has the user's frames, outermost first. Raises ``LookupError`` where none of them is in a loop."""
    for frame in stack:
        for block in _blocks_around(_tree(frame), frame.f_lineno):
            if isinstance(block, (ast.For, ast.While)):
                return _passes(block, frame)
    raise LookupError


def planned_passes(stack: Sequence[FrameType]) -> int:
    """How often the first frame's call is made if no loop ends early. A loop of unknown length counts once."""
    total, clauses = 1.0, set[ast.comprehension]()
    for frame in stack:
        clauses.update(_clauses_around(frame))
        if frame.f_code.co_name in _EXPRESSIONS:
            continue
        total *= _items(clauses, frame) if clauses else 1
        for block in _blocks_around(_tree(frame), frame.f_lineno):
            with contextlib.suppress(Exception):  # Whatever the user's object raises for `len`.
                match block:
                    case ast.For():
                        total *= max(1, _length(block.iter, frame))
                    case ast.If(test=ast.Compare(ast.BinOp(op=ast.Mod(), right=period), [ast.Eq()])):
                        total /= _value(period, frame) if frame.f_lineno <= (block.body[-1].end_lineno or 0) else 1
    return max(1, round(total))


def _passes(loop: ast.For | ast.While, frame: FrameType) -> Passes | None:
    if isinstance(loop, ast.While) or any(map(_may_end_early, loop.body)):
        return None
    names = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
    try:
        return Passes(_length(loop.iter, frame), lambda: list(map(frame.f_locals.get, names)))
    except Exception:  # Whatever the user's object raises for `len`.
        return None
