"""Finding the statements of a training step that look like tensor work alone, and putting a switch before them.

The statements stay where they are, on their own lines::

    if step.is_on and step.takes():
        loss, = step.results()
    else:
        loss = ...
        loss.backward()
        step.is_on and step.ended()

A GAN uses the generator's output on both sides of the critic's update. Two such runs of statements get a common switch,
and their own ones count only once that is off.
"""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import itertools
import linecache
import re
from collections.abc import Callable, Iterator, Sequence, Set
from types import CodeType
from typing import Any

from nbperf._compat import dynamo
from nbperf.observe.usercode import nested_code, parse_cell
from nbperf.observe.variables import flow
from nbperf.speedups.graphs.statements import Part, Statements

#: A statement that calls one of these works on the host, and so runs as it is.
_ON_HOST = re.compile(
    r"(.*\.)?(item|cpu|cuda|to|numpy|tolist|append|extend|step|update|unscale_|set_\w+|add_scalar"
    r"|(as_|[A-Z]\w*)?[Tt]ensor|from_numpy)|print|float|int|next|(np|numpy|random|time|wandb)\..*"
)
#: Code with one of these may not mean the same in a function of its own.
_TIED_TO_FRAME = {"super", "locals", "vars", "globals", "eval", "exec", "get_ipython"}
_PLAIN = (ast.Assign, ast.AugAssign, ast.Expr, ast.With, ast.For, ast.Pass)
_LAZY = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_FUTURES = __future__.annotations.compiler_flag
_MARK = "nbperf step "


def _calls(node: ast.AST, but: Sequence[ast.Call] = ()) -> list[str]:
    return [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call) and each not in but]


def _moves(node: ast.AST, batch: Set[str]) -> Iterator[tuple[str, ast.Call]]:
    """Each argument such as ``x.to(device)`` in which ``x`` is of the loop's ``batch``."""
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    for argument in (one for each in calls for one in (*each.args, *(keyword.value for keyword in each.keywords))):
        match argument:
            case ast.Call(ast.Attribute(ast.Name(name), "to" | "cuda")) if name in batch:
                yield from [(name, argument)] * (len(_calls(argument)) == 1)


def _names(node: ast.AST, kind: type = ast.expr_context) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, kind)}


def _takes_gradient(node: ast.AST) -> bool:
    return any(name.endswith((".backward", "autograd.grad")) for name in _calls(node))


def _is_plain(node: ast.AST) -> bool:
    match node:
        case ast.Yield() | ast.YieldFrom() | ast.Await() | ast.NamedExpr() | ast.For(orelse=[_, *_]):
            return False
        case ast.Name(name) | ast.Attribute(attr=name) if re.fullmatch(r"__.*(?<!__)", name):
            return False
        case ast.Assign(targets):
            return not any(isinstance(each, (ast.Attribute, ast.Subscript)) for each in targets)
    return isinstance(node, _PLAIN) or not isinstance(node, ast.stmt)


def _optimizer(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "step"), [], [])) if re.fullmatch(r"[\w.]+", ast.unparse(owner)):
            return owner if _is_plain(owner) else None
    return None


def _belong_together(first: list[ast.stmt], update: list[ast.stmt], second: list[ast.stmt]) -> bool:
    if len(update) != 1 or (optimizer := _optimizer(update[0])) is None:
        return False
    bound = set(flow(*first)[1])
    train = any(map(_takes_gradient, first)) and any(map(_takes_gradient, second))
    return train and not bound.isdisjoint(flow(*second)[0]) and bound.isdisjoint(_names(optimizer))


def _loops(node: ast.AST) -> list[ast.For]:
    return [each for each in ast.walk(node) if isinstance(each, ast.For)]


def _own_variables(loop: ast.For) -> set[str]:
    """Those that stay as they were if the loop is empty."""
    read, bound = flow(loop)
    return set(bound) - set(read)


def _reads(node: ast.AST, *, in_loops: bool, hidden: Set[str] = frozenset()) -> Iterator[str]:
    """Without ``in_loops``, a simple loop's reads of its own variables do not count."""
    if isinstance(node, ast.AugAssign):
        yield from _names(node.target) - hidden
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store) and node.id not in hidden:
        yield node.id
    elif not in_loops and isinstance(node, ast.For) and _loops(node) == [node] and all(map(_is_plain, ast.walk(node))):
        hidden = _own_variables(node)
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, in_loops=in_loops, hidden=hidden)


def _counters(loop: ast.AST) -> set[str]:
    match loop:
        case ast.For(target, ast.Call(ast.Name("range" | "trange"))):
            return _names(target)
        case ast.For(ast.Tuple([first, *_]), ast.Call(ast.Name("enumerate"))):
            return _names(first)
    return set()


def _working_range(run: list[ast.stmt]) -> tuple[int, int]:
    """From the first statement that may launch a kernel to just after the last."""
    works = [i for i, each in enumerate(run) if any(not name.endswith(".zero_grad") for name in _calls(each))]
    return (works[0], works[-1] + 1) if works else (0, 0)


class _Scope:
    """A function or a top-level statement, which ``rewrite`` changes in place."""

    def __init__(self, node: Any, code: CodeType) -> None:
        self._node, self._code, self._at_top = node, code, not code.co_flags & inspect.CO_OPTIMIZED
        self.found: list[Statements] = []
        own = {*code.co_varnames, *code.co_cellvars}
        self._variables = _names(node, ast.Store) if self._at_top else own | set(code.co_freevars)
        lazy = (each for each in ast.walk(node) if isinstance(each, _LAZY) and each is not node)
        self._bindable = own - {name for each in lazy for name in _names(each) if name in code.co_cellvars}
        self._batch = {name for each in _loops(node) for name in _names(each.target)}
        self._read, self._read_after_loops = (set(_reads(node, in_loops=each)) for each in (True, False))

    def _may_move(self, statement: ast.stmt, counters: set[str]) -> bool:
        if isinstance(statement, ast.AugAssign) or not all(map(_is_plain, ast.walk(statement))):
            return False
        calls = _calls(statement, but=[call for _, call in _moves(statement, self._batch)])
        if _names(statement) & (counters | _TIED_TO_FRAME) or any(map(_ON_HOST.fullmatch, calls)):
            return False
        leaks = any(_own_variables(each) & self._read_after_loops for each in _loops(statement))
        return self._at_top or (set(flow(statement)[1]) <= self._bindable and not leaks)

    def rewrite(self, node: Any, counters: set[str], repeats: bool) -> None:
        counters, repeats = _counters(node) or counters, repeats or isinstance(node, (ast.For, ast.While))
        for block in (node.body, getattr(node, "orelse", [])):
            moves = [repeats and self._may_move(each, counters) for each in block]
            is_step = any(_takes_gradient(each) for each in itertools.compress(block, moves))
            moves = [each and is_step for each in moves]
            groups = itertools.groupby(zip(block, moves, strict=True), lambda pair: pair[1])
            runs, new = [(moved, [each for each, _ in pairs]) for moved, pairs in groups], list[ast.stmt]()
            while runs:
                moved, run = runs.pop(0)
                if moved and len(runs) > 1 and _belong_together(run, runs[0][1], runs[1][1]):
                    new += self._joined(run, runs.pop(0)[1][0], runs.pop(0)[1])
                else:
                    new += self._switched(run) if moved else run
                for each in () if moved else run:
                    if isinstance(each, (ast.For, ast.While, ast.If, ast.With)):
                        self.rewrite(each, counters, repeats)
            block[:] = new

    def _switched(self, run: list[ast.stmt], condition: str = "True") -> list[ast.stmt]:
        start, end = _working_range(run)
        if not (inside := run[start:end]):
            return run
        return [*run[:start], self._switch(self._lifted([inside]), condition, lambda _: inside), *run[end:]]

    def _joined(self, first: list[ast.stmt], update: ast.stmt, second: list[ast.stmt]) -> list[ast.stmt]:
        start, end = _working_range(first)[0], _working_range(second)[1]
        before, first, second, after = first[:start], first[start:], second[:end], second[end:]

        def apart(step: str) -> list[ast.stmt]:
            return [*self._switched(first, f"not {step}.is_on"), update, *self._switched(second, f"not {step}.is_on")]

        return [*before, self._switch(self._lifted([first, second], _optimizer(update)), "True", apart), *after]

    def _switch(self, statements: Statements, condition: str, otherwise: Callable[[str], list[ast.stmt]]) -> ast.stmt:
        """``otherwise`` gives the statements as written, from the expression for this step."""
        step = repr(f"{_MARK}{len(self.found)}")
        self.found.append(statements)
        taken = "pass" if self._at_top else f"[{', '.join(statements.bound)}] = {step}.results()"
        switch: Any = _on_line(f"if {condition} and {step}.is_on and {step}.takes(): {taken}", statements.place[1])
        inside = otherwise(step)
        switch.orelse = [*inside, _on_line(f"{step}.is_on and {step}.ended()", inside[-1].lineno)]
        return switch  # type: ignore[no-any-return]

    def _lifted(self, runs: list[list[ast.stmt]], optimizer: ast.expr | None = None) -> Statements:
        copies, moves = self._without_moves([each for run in runs for each in run])
        parts = (self._part(run, moves.keys()) for run in (copies[: len(runs[0])], copies[len(runs[0]) :]) if run)
        place = self._code.co_filename, runs[0][0].lineno, self._code.co_name
        return Statements(tuple(parts), self._stepping(optimizer) if optimizer else None, place, self._at_top, moves)

    def _stepping(self, optimizer: ast.expr) -> CodeType:
        pair: Any = _on_line(f"{ast.unparse(optimizer)}, lambda optimizer: optimizer.step()", optimizer.lineno)
        return self._expression(pair.value)

    def _expression(self, node: ast.expr) -> CodeType:
        return compile(ast.Expression(node), self._code.co_filename, "eval", dont_inherit=True)

    def _part(self, inside: list[ast.stmt], moved: Set[str]) -> Part:
        read, bound = flow(*inside)
        given = [each for each in read if each in self._variables or each in moved]
        if self._at_top:
            code = _compiled(inside, self._code)
        else:
            in_loops = {name for each in inside for loop in _loops(each) for name in _own_variables(loop)}
            bound = [each for each in bound if each in self._read and each not in in_loops]
            function: Any = _on_line(f"def step({', '.join(given)}): pass", inside[0].lineno)
            function.body = [*inside, _on_line(f"return [{', '.join(bound)}]", inside[-1].lineno)]
            code = next(each for each in _compiled([function], self._code).co_consts if isinstance(each, CodeType))
        return Part(code.replace(co_name=self._code.co_name), tuple(given), tuple(bound))

    def _without_moves(self, inside: list[ast.stmt]) -> tuple[list[ast.stmt], dict[str, tuple[str, CodeType]]]:
        """A copy with a variable for each move to the GPU that can be made first: that of a batch with no other use."""
        block, moves = copy.deepcopy(ast.Module(inside, [])), dict[str, tuple[str, CodeType]]()
        stored, others = _names(block, ast.Store), dict[ast.AST, ast.AST]()
        for batch, call in (found := list(_moves(block, self._batch))):
            uses = sum(isinstance(each, ast.Name) and each.id == batch for each in ast.walk(block))
            if uses == sum(name == batch for name, _ in found) and not _names(call) & stored:
                name = f"{batch}_on_the_gpu_{len(moves)}"
                moves[name] = batch, self._expression(call)
                others[call] = ast.copy_location(ast.Name(name, ast.Load()), call)
        return _Replacing(others).visit(block).body, moves


class _Replacing(ast.NodeTransformer):
    def __init__(self, others: dict[ast.AST, ast.AST]) -> None:
        self._others = others

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self._others.get(node) or self.generic_visit(node)


def _on_line(source: str, line: int) -> ast.stmt:
    return ast.increment_lineno(ast.parse(source), line - 1).body[0]


def _compiled(body: list[ast.stmt], like: CodeType) -> CodeType:
    code: CodeType = compile(
        ast.Module(body, []), like.co_filename, "exec", like.co_flags & _FUTURES, dont_inherit=True
    )
    return code


def _counterpart(body: list[ast.stmt], code: CodeType) -> CodeType | None:
    whole = _compiled(body, code)
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return whole.replace(co_name=code.co_name)  # Colab's IPython renames a statement after its line.
    place = code.co_name, code.co_firstlineno
    return next((each for each in nested_code(whole) if (each.co_name, each.co_firstlineno) == place), None)


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _source_of(code: CodeType) -> tuple[list[ast.stmt], ast.stmt] | None:
    """The statements that compile to exactly this code, and its own node among or inside them."""
    body = parse_cell("".join(linecache.getlines(code.co_filename))).body
    line = max(line or 0 for *_, line in code.co_lines())
    top = next((each for each in body if _first_line(each) <= line <= (each.end_lineno or 0)), None)
    if top is None:
        return None
    functions = (each for each in ast.walk(top) if isinstance(each, ast.FunctionDef))
    own = next((each for each in functions if _first_line(each) == code.co_firstlineno), None)
    node = own if code.co_flags & inspect.CO_OPTIMIZED else top
    # A method call compiles differently where the same file has imported its object.
    imports = [each for each in body if isinstance(each, (ast.Import, ast.ImportFrom)) and own]
    return next(((unit, node) for unit in ([top], [*imports, top]) if node and _counterpart(unit, code) == code), None)


def with_switches(code: CodeType, new_step: Callable[[Statements], object]) -> CodeType:
    """The code of a function or a top-level statement with its steps switched, or as it is."""
    suspends = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    if suspends or {"backward", "grad"}.isdisjoint(code.co_names):
        return code
    try:
        source = _source_of(code)
    except SyntaxError:
        return code
    is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    if source is None or not (is_function or isinstance(source[1], (ast.For, ast.While, ast.If, ast.With))):
        return code
    if _names(source[1]) & _TIED_TO_FRAME - {"super", "globals", "get_ipython"}:  # They may read any variable.
        return code
    scope = _Scope(copy.deepcopy(source[1]), code)
    scope.rewrite(source[1], set(), repeats=is_function)
    new = scope.found and _counterpart(source[0], code)
    if not new or new.co_freevars != code.co_freevars:
        return code
    steps = {f"{_MARK}{index}": new_step(each) for index, each in enumerate(scope.found)}
    new = new.replace(co_consts=tuple(steps.get(each, each) if type(each) is str else each for each in new.co_consts))
    dynamo.skip_frame(new)
    return new
