"""``%fast on``: every later cell runs under fast, with no line of its own."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from nbperf._compat.patching import Patches
from nbperf.frontends.cell import MAGICS
from nbperf.frontends.output import Output
from nbperf.observe.usercode import without_our_frames

#: The magics measure the code as written, or bring their own options.
_OWN_MAGIC = re.compile(
    rf"^([\w \t,.]+=)?\s*%%?({'|'.join(MAGICS)}|timeit|prun)\b|^[^#\n]*\bprofile_fit\(", re.MULTILINE
)


def _hiding_our_frames(show: Any) -> Any:
    def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (error := (exc_tuple or sys.exc_info())[1]) is not None:
            error.__traceback__ = without_our_frames(error.__traceback__, anywhere=True)
            exc_tuple = type(error), error, error.__traceback__
        return show(exc_tuple, *args, **kwargs)

    return showtraceback


class AlwaysFast:
    """IPython runs each cell itself, between two events. A cell that a cell runs is part of that one."""

    def __init__(self, shell: Any, *, exact: bool, gpu: str | None, quiet: bool) -> None:
        from nbperf import api

        self._shell, self._quiet = shell, quiet
        self._speeding_up = api.for_every_cell(exact=exact, gpu=gpu)
        self._running = contextlib.ExitStack()
        self._depth = 0
        for event, handler in self._handlers():
            shell.events.register(event, handler)

    def _handlers(self) -> list[tuple[str, Any]]:
        return [("pre_run_cell", self._before), ("post_run_cell", self._after)]

    def close(self) -> None:
        for event, handler in self._handlers():
            self._shell.events.unregister(event, handler)
        self._running.close()

    def _before(self, info: Any) -> None:
        self._depth += 1
        if self._depth > 1 or _OWN_MAGIC.search(info.raw_cell):
            return
        output = Output(self._shell, quiet=self._quiet)

        def progress(text: str, done: float | None = None) -> None:
            output.start()
            output.progress(text, done)

        self._running.push(output)
        session = self._running.enter_context(self._speeding_up(info.raw_cell, output.show, progress))
        session.give_way = self._running.close

        def adopting(run: Any) -> Any:
            return lambda code, *args, **kwargs: run(session.adopt(code, self._shell.user_ns), *args, **kwargs)

        patches = self._running.enter_context(Patches())
        patches.wrap(self._shell, "run_code", adopting)
        patches.wrap(self._shell, "showtraceback", _hiding_our_frames)

    def _after(self, result: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            error = result and result.error_in_exec
            self._running.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))
