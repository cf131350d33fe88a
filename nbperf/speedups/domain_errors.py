"""Functions that fail just past the edge of their domain, where a rounded product can land.

In bfloat16 a cosine reaches 1, and ``sqrt(1 - cos**2)`` has no gradient. A covariance stops being positive definite.
Both happen late in a run, so a check on a new network cannot show them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from nbperf._compat import autograd

#: What to look for in the user's code, where there is no autograd graph to follow.
NAMES = {"acos", "asin", "atanh", "cholesky", "cholesky_ex", "logdet", "slogdet", "MultivariateNormal"}
_AT_EDGE = re.compile(r"Acos|Asin|Atanh|Cholesky\w*|TriangularSolve|Linalg(Cholesky|Inv|Solve|Slogdet|Det|Eig|Lu)\w*")
#: Which input of a solver is the right-hand side, where any value will do.
_RIGHT_SIDES = {"LinalgSolveEx": 1, "LinalgSolveTriangular": 1, "CholeskySolve": 0, "TriangularSolve": 0}
#: These are at their edge for ``1 - x``.
_AT_ZERO = re.compile(r"Sqrt|Rsqrt|Log|Log1P")
_PRODUCT = re.compile(r"(Addm|Bm|Baddbm|M)m|Convolution")
#: Whatever these are given, their result is in range.
_RENEWING = re.compile(rf"{_PRODUCT.pattern}|Div|Exp|Sigmoid|Tanh|\w*(Softmax|Norm)\w*|Softplus")
_PASSING = re.compile(r"Clamp\w*|Add|ToCopy|View")


def reason(functions: Iterable[str]) -> str:
    """Why nothing may be rounded before one of these, or nothing."""
    function = max(functions, default="")
    return function and f"rounding could give `{function}` a value that it cannot take"


def is_product(node: Any) -> bool:
    return bool(_PRODUCT.fullmatch(autograd.kind_of(node)))


def behind(roots: Iterable[Any], is_rounded: Callable[[Any], bool], ends: Iterable[Any] = ()) -> str:
    """Such a function that gets a rounded node's value, in the autograd graph from these tensors to those nodes."""
    pending = [(getattr(each, "grad_fn", None), "", False) for each in roots]
    seen, ends = set(), set(ends)
    while pending:
        node, function, is_at_edge = state = pending.pop()
        if node is None or node in ends or state in seen:
            continue
        if is_at_edge and is_rounded(node):
            return function
        seen.add(state)
        name = autograd.kind_of(node)
        if _AT_EDGE.fullmatch(name) or (_AT_ZERO.fullmatch(name) and not is_at_edge):
            function = autograd.operator_of(node).removeprefix("linalg_").removesuffix("_ex")
            is_at_edge = not _AT_ZERO.fullmatch(name)
        elif function and name == ("Neg" if function == "log1p" else "Rsub"):
            is_at_edge = True
        elif _RENEWING.fullmatch(name) or not (is_at_edge or _PASSING.fullmatch(name)):
            function, is_at_edge = "", False
        for place, (each, _) in enumerate(node.next_functions):
            pending.append((each, "", False) if place == _RIGHT_SIDES.get(name) else (each, function, is_at_edge))
    return ""
