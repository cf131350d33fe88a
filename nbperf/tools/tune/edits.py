"""Small rewrites: keyword arguments, copies that do not block, and metrics that stay on the device."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import libcst as cst
from libcst import matchers as m

from nbperf.tools.tune.syntax import Tree, code_of, find, flow, mapped

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_ITEM = m.Call(m.Attribute(attr=m.Name("item")), [])
_TO_GPU = re.compile(r"""\.cuda\(\)$|\.to\((device=)?([\w.]*(device|DEVICE|dev)|["']cuda(:\d)?["'])\)$""")
_TRUTHS = m.Comparison() | m.Call(m.Attribute(attr=m.Name("eq") | m.Name("ne")))
_COUNT = m.Call(m.Attribute(m.Call(m.Attribute(_TRUTHS, m.Name("sum")), []), m.Name("item")), [])
_FRACTION = re.compile(r"loss|mean|float|(?<!/)/(?!/)|\b\d+\.\d", re.IGNORECASE)
_LIST_END = "{0}[:] = [each.item() if torch.is_tensor(each) else each for each in {0}]"


@dataclass(frozen=True)
class Keywords:
    """Arguments, as source code, for calls of ``callee``: all of them, or the one on ``line``."""

    callee: str
    values: Mapping[str, str]
    line: int = 0
    #: A function that the call's result is passed through.
    wrapper: str = ""


def _with_keywords(call: cst.Call, values: Mapping[str, str]) -> cst.Call:
    args, left = list(call.args), dict(values)
    for index, arg in enumerate(args):
        if arg.keyword is not None and arg.keyword.value in left:
            args[index] = arg.with_changes(value=cst.parse_expression(left.pop(arg.keyword.value)))
    for name, value in left.items():
        new = cst.Arg(cst.parse_expression(value), cst.Name(name), _TIGHT)
        if args:  # The new one ends the call as the last one did, and is separated as the others are.
            new = new.with_changes(comma=args[-1].comma, whitespace_after_arg=args[-1].whitespace_after_arg)
            comma = args[-2].comma if len(args) > 1 else cst.MaybeSentinel.DEFAULT
            if isinstance(comma, cst.Comma) and "#" in code_of(comma):
                comma = cst.MaybeSentinel.DEFAULT
            args[-1] = args[-1].with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace(""))
        args.append(new)
    return call.with_changes(args=args)


def set_keywords(tree: Tree, keywords: Keywords) -> bool:
    """Whether there was such a call."""
    found = []

    def change(original: Any, node: Any) -> Any:
        is_it = isinstance(node, cst.Call) and re.fullmatch(rf"([\w.]+\.)?{keywords.callee}", code_of(node.func))
        if is_it and (not keywords.line or tree.covers(node, [keywords.line])):
            found.append(node)
            call = _with_keywords(node, keywords.values)
            return cst.Call(cst.parse_expression(keywords.wrapper), [cst.Arg(call)]) if keywords.wrapper else call
        return node

    tree.change(change)
    return bool(found)


def is_move_to_gpu(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and bool(
        _TO_GPU.search(code_of(node).replace(", non_blocking=True", "").replace("non_blocking=True", ""))
    )


def unblock_copies(tree: Tree, step_lines: set[int]) -> None:
    """Of the batches of the loop around the step."""

    def change(original: Any, loop: Any) -> Any:
        if not (isinstance(loop, cst.For) and tree.covers(loop, step_lines)):
            return loop
        batch = {name.value for name in find(loop.target, m.Name())}
        for statement in loop.body.body if isinstance(loop.body, cst.IndentedBlock) else ():
            read, bound = flow([statement])
            batch.update(bound if read and set(read) <= batch else ())
        for call in find(loop.body, m.Call()):
            root = re.match(r"\w*", code_of(call))
            if is_move_to_gpu(call) and root and root[0] in batch:
                chosen.add(code_of(call))
        return loop

    chosen: set[str] = set()
    tree.change(change)
    tree.change(
        lambda _, node: (
            _with_keywords(node, {"non_blocking": "True"})
            if isinstance(node, cst.Call) and code_of(node) in chosen
            else node
        )
    )


def _sum_into(statement: Any) -> str:
    """The name that a statement adds a tensor's value to."""
    if (
        isinstance(statement, cst.AugAssign)
        and isinstance(statement.operator, cst.AddAssign)
        and isinstance(statement.target, cst.Name)
    ):
        simple = m.matches(statement.value, _ITEM | m.BinaryOperation(_ITEM, m.Multiply() | m.Divide()))
        return statement.target.value if simple and len(find(statement.value, _ITEM)) == 1 else ""
    return ""


def _append_to(statement: Any) -> str:
    shape = m.Expr(m.Call(m.Attribute(m.Name(), m.Name("append")), [m.Arg(_ITEM)]))
    return str(statement.value.func.value.value) if m.matches(statement, shape) else ""


def _without_item(statement: Any, ending: str) -> Any:
    return mapped(
        statement,
        lambda _, node: cst.parse_expression(code_of(node.func.value) + ending) if m.matches(node, _ITEM) else node,
    )


def _set_to_floats(tree: Tree) -> set[str]:
    """The names that are given a float literal, as in ``total, correct = 0.0, 0``."""
    pairs: list[tuple[Any, Any]] = []
    for assignment in find(tree.module, m.Assign()):
        for target in (each.target for each in assignment.targets):
            sides = (
                [each.value for each in getattr(side, "elements", ())] or [side] for side in (target, assignment.value)
            )
            pairs += zip(*sides, strict=False)
    return {name.value for name, value in pairs if isinstance(name, cst.Name) and isinstance(value, cst.Float)}


def _reads_until(tree: Tree, loop: Any, name: str) -> int:
    """Before a loop and in it. A list that is passed on before may be read in the loop under another name."""
    names = find(tree.module, m.Name())
    assigned = {each.target for each in find(tree.module, m.AssignTarget() | m.AnnAssign())}
    assigned |= {part.value for each in assigned for part in getattr(each, "elements", ())}
    until = names[: names.index(find(loop, m.Name())[-1]) + 1]
    return sum(each.value == name and each not in assigned for each in until)


def _with_numbers_after(tree: Tree, loop: Any, new_loop: Any, kinds: Mapping[str, str]) -> list[Any]:
    """A list gets its numbers also after a ``return`` or an interrupt, since it is then still plotted."""
    ends: list[Any] = [
        cst.parse_statement((_LIST_END if kind == "list" else "{0} = {1}({0})").format(name, kind))
        for name, kind in kinds.items()
    ]
    if "list" not in kinds.values():
        return [new_loop, *ends]
    body = tree.inherit(cst.IndentedBlock([tree.inherit(new_loop.with_changes(leading_lines=()), loop)]), loop)
    return [cst.Try(body, finalbody=cst.Finally(cst.IndentedBlock(ends)), leading_lines=new_loop.leading_lines)]


def _metrics(tree: Tree, loop: Any, statements: list[Any]) -> dict[str, str]:
    """The variables that these statements gather values in, each an ``int``, a ``float`` or a ``list``."""
    fractional = _set_to_floats(tree)
    losses = {code_of(each.func.value) for each in find(tree.module, m.Call(m.Attribute(attr=m.Name("backward"))))}
    kinds: dict[str, str] = {}
    floats = set(fractional)
    for statement in statements:
        if name := _sum_into(statement):
            counts = m.matches(statement.value, _COUNT)
            kinds[name] = "int" if counts and name not in fractional and kinds.get(name) != "float" else "float"
            source = code_of(find(statement.value, _ITEM)[0].func.value)
            if source in losses or _FRACTION.search(code_of(statement.value)):
                floats.add(name)
        elif (name := _append_to(statement)) and _reads_until(tree, loop, name) == 1:
            kinds[name] = "list"
    # A sum of unknown tensors may be a count, which has to print as one.
    return {name: kind for name, kind in kinds.items() if kind != "float" or name in floats}


def keep_metrics_on_device(tree: Tree, step_lines: set[int], read_elsewhere: set[str]) -> None:
    """``total += loss.item()`` sums in float64 on the device, and becomes a number where it is read."""
    loops = tree.loops_around(step_lines)
    if not loops:
        return
    loop: Any = loops[-1]
    statements = list(find(loop.body, m.AugAssign() | m.Expr()))
    kinds = {name: kind for name, kind in _metrics(tree, loop, statements).items() if name not in read_elsewhere}
    # A name in any of these places is no reading of the variable.
    places = [node.target for node in find(loop, m.AugAssign() | m.AssignTarget())]
    places += [
        getattr(node, "attr", None) or getattr(node, "keyword", None) for node in find(loop, m.Attribute() | m.Arg())
    ]
    written = {
        each
        for place in places
        if place
        for each in (find(place, m.Name()) if isinstance(place, cst.Tuple) else [place])
    }
    inside = {each for block in (loop.body, loop.orelse) if block for each in find(block, m.Name())}

    def change(original: Any, node: Any) -> Any:
        if original in inside and original not in written and kinds.get(node.value, "list") != "list":
            return cst.parse_expression(f"{kinds[node.value]}({node.value})").with_changes(
                lpar=node.lpar, rpar=node.rpar
            )
        if any(original is each for each in statements) and (
            kind := kinds.get(_sum_into(original) or _append_to(original))
        ):
            return _without_item(node, {"int": "", "float": ".detach().double()", "list": ".detach()"}[kind])
        if original is loop:
            return _with_numbers_after(tree, loop, node, kinds)
        return node

    tree.change(change)
