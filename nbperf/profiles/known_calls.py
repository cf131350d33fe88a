"""Slow calls that have a known cure, with the user's own line rewritten. One function each, listed in ``_CURES``."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from nbperf.profiles.facts import HotLine

_JOINS = re.compile(r"(\w+\.)?(cat|concat|concatenate|vstack|hstack)|(np|numpy)\.append")
_READS = re.compile(r"(\w+\.)*(load|loadtxt|genfromtxt|read_\w+|from_pretrained|File|listdir|glob)")


class Cure(NamedTuple):
    advice: str
    fix: str


def _calls(statement: ast.AST, name: str) -> list[ast.Call]:
    return [each for each in ast.walk(statement) if isinstance(each, ast.Call) and ast.unparse(each.func) == name]


def _replaced(statement: ast.AST, old: ast.AST, new: str) -> str:
    return ast.unparse(statement).replace(ast.unparse(old), new)


def _gc_or_empty_cache(statement: ast.stmt, line: HotLine) -> Cure | None:
    if re.fullmatch(r"(gc\.)?collect", line.call):
        why = "A full garbage collection walks every Python object, and tensors are freed without one."
    elif line.call.endswith("empty_cache"):
        why = "It gives PyTorch no extra memory, and the next step has to ask the driver for what it handed back."
    else:
        return None
    return Cure(f"{why} Leave it out of the loop.", f"pass  # was: {line.source}")


def growing_join(statement: ast.stmt) -> Cure | None:
    """For ``a = torch.cat([a, b])`` and its kind."""
    match statement:
        case ast.Assign([target], ast.Call(function, [ast.List(parts) | ast.Tuple(parts), *rest]) as call):
            name = ast.unparse(target)
            if not _JOINS.fullmatch(ast.unparse(function)) or len(parts) != 2 or ast.unparse(parts[0]) != name:
                return None
            others = "".join(f", {ast.unparse(each)}" for each in (*rest, *call.keywords))
            joined, piece = f"{ast.unparse(function)}({{}}{others})", ast.unparse(parts[1])
        case ast.Assign(
            [target], ast.Call(ast.Attribute(ast.Name("np" | "numpy" as numpy), "append"), [first, second], [])
        ):
            if (name := ast.unparse(target)) != ast.unparse(first):
                return None
            joined, piece = f"{numpy}.concatenate({{}}, axis=None)", ast.unparse(second)
        case _:
            return None
    parts_name = f"{name}_parts" if re.fullmatch(r"[\w.]+", name) else "parts"
    return Cure(
        "It concatenates onto its own result, and so copies all the earlier parts every time. Collect them in a list.",
        f"{parts_name} = [{name}]  # once, before the loop\n{parts_name}.append({piece})  # in place of this line\n"
        f"{name} = {joined.replace('{}', parts_name, 1)}  # once, after the loop",
    )


def _joining(statement: ast.stmt, line: HotLine) -> Cure | None:
    return growing_join(statement) if not line.call or _JOINS.fullmatch(line.call) else None


def _frame_lookup(node: ast.AST) -> tuple[ast.expr, str, ast.expr] | None:
    """The frame, what selects its columns, and the row, where an expression takes one row by its position."""
    match node:
        case ast.Subscript(
            ast.Subscript(ast.Attribute(frame, "iloc"), row), ast.Constant(str()) | ast.List() as columns
        ):
            return None if isinstance(row, ast.Tuple) else (frame, f"[{ast.unparse(columns)}]", row)
        case ast.Subscript(ast.Attribute(frame, "iloc" | "iat"), ast.Tuple([row, columns])):
            is_fixed = not any(isinstance(each, ast.Name) for each in ast.walk(columns))
            return (frame, f".iloc[:, {ast.unparse(columns)}]", row) if is_fixed else None
        case ast.Attribute(ast.Subscript(ast.Attribute(frame, "iloc"), row), "values" | "to_numpy"):
            return None if isinstance(row, ast.Tuple) else (frame, "", row)
    return None


def _pandas_rows(statement: ast.stmt, line: HotLine) -> Cure | None:
    if line.package != "pandas" or not re.search(r"\.(i?loc|i?at)\[|\.iterrows\(", line.source):
        return None
    advice = "pandas builds a new object for every row that it is asked for. Take the columns out as arrays once."
    for node in ast.walk(statement):
        if found := _frame_lookup(node):
            frame, columns, row = found
            array = "self.columns_array" if ast.unparse(frame).startswith("self.") else "columns_array"
            taken = f"{array}[{ast.unparse(row)}]"
            new = _replaced(statement, node, taken + ".to_numpy" * (getattr(node, "attr", "") == "to_numpy"))
            new = new.replace(f"{taken}.values", taken).replace(f"{taken}.to_numpy()", taken)
            when = "once, in __init__" if array.startswith("self.") else "once"
            once = f"{array} = {ast.unparse(frame)}{columns}.to_numpy()  # {when}"
            return Cure(advice, f"{once}\n{new.replace(f'{taken}.to_list(', f'{taken}.tolist(')}")
    return Cure(advice, "# Call .to_numpy() on the columns once, and index those arrays here.")


def _reading_again(statement: ast.stmt, line: HotLine) -> Cure | None:
    """Its arguments are constants or the object's own attributes, so it reads the same every time."""
    for call in _calls(statement, line.call) if _READS.fullmatch(line.call) else ():
        parts = [each for argument in (*call.args, *call.keywords) for each in ast.walk(argument)]
        names = {each.id for each in parts if isinstance(each, ast.Name)}
        if (
            call.args
            and all(name == "self" or name.isupper() for name in names)
            and not any(isinstance(each, ast.Call) for each in parts)
        ):
            kept = "self.loaded" if line.function == "__getitem__" else "loaded"
            advice = "It reads the same thing again in every call. If that does not change, read it once."
            return Cure(advice, f"{kept} = {ast.unparse(call)}  # once, beforehand\n{_replaced(statement, call, kept)}")
    return None


def _output(statement: ast.stmt, line: HotLine) -> Cure | None:
    draws = line.package in ("matplotlib", "seaborn", "plotly", "IPython", "wandb", "tensorboardX", "mlflow")
    if not (draws or re.search(r"(^|\.)(save\w*|to_csv|dump|add_(histogram|image\w*|figure))$", line.call)):
        return None
    return Cure(
        "It draws or saves. Do that less often.",
        f"if step % 100 == 0:  # by your loop's own counter\n    {line.source}",
    )


_CURES: tuple[Callable[[ast.stmt, HotLine], Cure | None], ...] = (
    _gc_or_empty_cache,
    _joining,
    _pandas_rows,
    _reading_again,
    _output,
)


def cure_for(line: HotLine | None) -> Cure | None:
    try:
        body = ast.parse(line.source).body if line else []
    except SyntaxError:  # The head of a loop.
        body = [ast.Pass()]
    return next(filter(None, (each(body[0], line) for each in _CURES)), None) if line and body else None
