"""Running code under a session, and delivering its report however the run ends."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

from nbperf.core.errors import describe
from nbperf.fit.assemble import Assembler
from nbperf.fit.report import ProfileReport
from nbperf.fit.session import Session

Deliver = Callable[[ProfileReport], None]


@contextlib.contextmanager
def profiling(session: Session, deliver: Deliver, preview: Deliver | None = None) -> Iterator[None]:
    """The user's exception is raised again unchanged, after the report on what ran."""
    assembler = Assembler(session)
    if preview is not None:
        session.on_preview = lambda: preview(assembler.report("running"))
    try:
        with session.running():
            yield
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt)
        try:
            deliver(assembler.report("interrupted" if interrupted else "failed"))
        except Exception as fault:
            warnings.warn(f"nbperf could not report on what ran ({describe(fault)}).", stacklevel=3)
        raise
    deliver(assembler.report("stopped" if session.watcher.stopped else "finished"))
