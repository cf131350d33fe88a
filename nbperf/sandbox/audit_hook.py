"""Blocking any change that has got past the wrappers, through a reference to a function that nobody could find.

Python tells audit hooks of every such call. A hook cannot be removed, so there is one, and outside trials it is a
built-in function that does nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any

from nbperf._compat.dynamo import untraced
from nbperf.sandbox.blocked import Blocked
from nbperf.sandbox.callers import Callers, is_trusted_call
from nbperf.sandbox.overlay import WRITE_FLAGS, Overlay

_FILE_CHANGES = "remove rename rmdir mkdir truncate chmod chown utime link symlink setxattr removexattr"
_EVENTS = {
    "open": "writes to a file in a way that cannot be diverted",
    **{f"os.{name}": "changes a file in a way that cannot be diverted" for name in _FILE_CHANGES.split()},
    **dict.fromkeys(("os.system", "os.exec", "os.posix_spawn", "os.spawn"), "starts another program"),
}


@functools.cache
def _hook() -> Any:
    hook = functools.partial(operator.is_)
    sys.addaudithook(hook)
    return hook


@contextlib.contextmanager
def checking(overlay: Overlay, callers: Callers) -> Iterator[None]:
    @untraced
    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and callers.in_trial():
            path = arguments[0]
            harmless = isinstance(path, int) or (event == "open" and not arguments[2] & WRITE_FLAGS)
            if not (harmless or overlay.is_outside(os.fsdecode(path)) or is_trusted_call()):
                raise Blocked(_EVENTS[event])

    hook, before = _hook(), _hook().func
    hook.__setstate__((check, (), {}, None))
    try:
        yield
    finally:
        hook.__setstate__((before, (), {}, None))
