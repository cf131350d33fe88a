"""Which objects hold state that a guard cannot see."""

from __future__ import annotations

import functools
import io
import re
import types
from typing import Any

from nbperf.observe import reach

_KNOWN_BASES = (dict, list, set, tuple, str, int, float, type, BaseException, types.SimpleNamespace)
#: Native objects that never change, or whose calls a ``CallTrace`` checks.
_HARMLESS = re.compile(
    r"(torch|numpy|typing|types|_thread\.(R?[Ll]ock)|_contextvars|_abc|datetime|decimal|operator|_cython\w*)\b"
    r"|_?collections\._tuplegetter|builtins\.(\w+_descriptor|builtin_function_or_method|method-wrapper|slice|code"
    r"|instancemethod|PyCapsule|mappingproxy)$"
)


def why_opaque(obj: object) -> str:
    kind: Any = type(obj)
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return "an iterator" if reach.has_native_state(kind) or not reach.is_open(obj) else ""
    return f"which is of type {kind.__name__}" if reach.is_frame(obj) or hides_state(kind) else ""


@functools.lru_cache(maxsize=1024)
def hides_state(kind: type) -> bool:
    native = [f"{base.__module__}.{base.__name__}" for base in filter(reach.has_native_state, kind.__mro__)]
    return bool(native) and not issubclass(kind, _KNOWN_BASES) and not any(map(_HARMLESS.match, native))
