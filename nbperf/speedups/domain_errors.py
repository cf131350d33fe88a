"""Functions that fail just past the edge of their domain, where a rounded product can land.

In bfloat16 a cosine reaches 1, and ``sqrt(1 - cos**2)`` has no gradient. A covariance stops being positive definite.
Both happen late in a run, so a check on a new network cannot show them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from nbperf._compat import autograd, dispatch

#: What to look for in the user's code, where there is no autograd graph to follow.
NAMES = {"acos", "asin", "atanh", "cholesky", "cholesky_ex", "logdet", "slogdet", "MultivariateNormal"}
# The patterns are for autograd's nodes, and for the operators that arrive whole under `inference_mode`.
_AT_EDGE = re.compile(
    r"A(rc)?(cos|sin|tanh)|Cholesky\w*|TriangularSolve|Inverse|Det|Logdet|Slogdet"
    r"|Linalg(Cholesky|Inv|Solve|Slogdet|Det|Eig|Lu)\w*"
)
#: Which input of a solver is the right-hand side, where any value will do.
_RIGHT_SIDES = {
    "LinalgSolve": 1,
    "LinalgSolveEx": 1,
    "LinalgSolveTriangular": 1,
    "CholeskySolve": 0,
    "TriangularSolve": 0,
}
#: These are at their edge for ``1 - x``.
_AT_ZERO = re.compile(r"Sqrt|Rsqrt|Log|Log1P")
_ROOTS = (0.5, -0.5)
_PRODUCT = re.compile(r"(Addm|Bm|Baddbm|M)m|Conv\w+|Linear|Matmul|Einsum")
#: Whatever these are given, their result is in range.
_RENEWING = re.compile(rf"{_PRODUCT.pattern}|Div|Exp|Sigmoid|Tanh|\w*(Softmax|Norm)\w*|Softplus")
_PASSING = re.compile(r"Clamp\w*|Clip|Relu|Maximum|Add|ToCopy|View")


def reason(functions: Iterable[str]) -> str:
    """Why nothing may be rounded before one of these, or nothing."""
    function = max(functions, default="")
    return function and f"rounding could give `{function}` a value that it cannot take"


def _kind(operator: str) -> str:
    """What autograd calls its node."""
    return operator.title().replace("_", "")


def may_be_among(operators: Iterable[str]) -> bool:
    kinds = set(map(_kind, set(operators)))
    has_zero = "Pow" in kinds or any(map(_AT_ZERO.fullmatch, kinds))
    return any(map(_AT_EDGE.fullmatch, kinds)) or (has_zero and not kinds.isdisjoint(("Rsub", "Sub", "Log1P")))


class _Node:
    """Stands for an autograd node, which a call without gradients lacks."""

    def __init__(self, operator: str, before: Iterable[_Node | None]) -> None:
        self._operator, self.next_functions = operator, [(each, 0) for each in before]

    def name(self) -> str:
        return _kind(self._operator)


def inside(run: Callable[[], object]) -> str:
    """Such a function that gets a product's value in this call."""
    nodes: list[_Node] = []
    by_memory: dict[int, _Node] = {}

    def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], operator: Callable[[], Any]) -> Any:
        inputs = [] if dispatch.reads_no_values(name) else autograd.tensors_in(args)
        given = list(map(autograd.dense_memory_of, inputs))
        is_root = name == "pow" and type(args[1]) is float and args[1] in _ROOTS
        nodes.append(_Node("sqrt" if is_root else name, map(by_memory.get, given)))
        for each in autograd.tensors_in(result := operator()):
            if (memory := autograd.dense_memory_of(each)) not in given or name.endswith("_"):  # Not for a view.
                by_memory[memory] = nodes[-1]
        return result

    with dispatch.watching(note):
        run()
    return behind(nodes, lambda node: bool(_PRODUCT.fullmatch(node.name())))


def behind(roots: Iterable[Any], is_rounded: Callable[[Any], bool], is_end: Callable[[Any], bool] | None = None) -> str:
    """Such a function that gets a rounded node's value, in the autograd graph from these nodes."""
    pending = [(each, "", False) for each in roots]
    seen = set()
    while pending:
        node, function, is_at_edge = state = pending.pop()
        if node is None or state in seen:
            continue
        if is_at_edge and is_rounded(node):
            return function
        seen.add(state)
        if is_end and is_end(node):
            continue
        is_root = autograd.exponent_of(node) in _ROOTS
        name = "Sqrt" if is_root else autograd.kind_of(node)
        if _AT_EDGE.fullmatch(name) or (_AT_ZERO.fullmatch(name) and not is_at_edge):
            function = "sqrt" if is_root else autograd.operator_of(node).removeprefix("linalg_").removesuffix("_ex")
            is_at_edge = not _AT_ZERO.fullmatch(name)
        elif function and name == ("Neg" if function == "log1p" else "Rsub"):
            is_at_edge = True
        elif function and name == "Sub" and not is_at_edge:
            pending += ((each, function, place == 1) for place, (each, _) in enumerate(node.next_functions))
            continue
        elif _RENEWING.fullmatch(name) or not (is_at_edge or _PASSING.fullmatch(name)):
            function, is_at_edge = "", False
        for place, (each, _) in enumerate(node.next_functions):
            pending.append((each, "", False) if place == _RIGHT_SIDES.get(name) else (each, function, is_at_edge))
    return ""
