"""Following time outside the model down to the user's innermost line and the call on it, in loader workers too."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from nbperf._compat import loading, ticks
from nbperf.observe import watch
from nbperf.observe.usercode import Place, frames, is_ours, is_user_file, span_at
from nbperf.observe.watch import Watcher
from nbperf.tools.profile_fit.clock import Position

LOADING, WORKER, OUTSIDE = "loading", "worker", "outside"
_MOST_KINDS = 4096
#: A worker reports on so many seconds of loading, and then runs undisturbed.
_WORKER_S = 2.0
_PLUMBING = {*sys.stdlib_module_names, "torch", "IPython", "numpy", "typing_extensions", "lightning_utilities"}


class Sample(NamedTuple):
    during: str
    #: The loop's own lines, and the user's innermost one.
    position: Position
    place: Place | None
    #: The lines and columns of the expression that runs there, where Python tells.
    span: tuple[int | None, ...] | None
    #: The library's function that it has called, and the innermost one outside torch and Python's own.
    callee: str
    deepest: str


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)}"


def _sample(during: str, position: Position, frame: FrameType, below: FrameType | None = None) -> Sample:
    callee: FrameType | None = None
    deepest = ""
    for each in itertools.takewhile(lambda each: each is not below, frames(frame)):
        code = each.f_code
        if is_user_file(code.co_filename):
            place = code.co_filename, each.f_lineno, code.co_name
            return Sample(
                during, position, place, span_at(code, each.f_lasti), _name(callee) if callee else "", deepest
            )
        if not is_ours(code.co_filename):
            callee = each
            if not deepest and str(each.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
                deepest = _name(each)
    return Sample(during, position, None, None, "", deepest)


class Sampler:
    def __init__(self, watcher: Watcher, position: Callable[[FrameType], Position]) -> None:
        self._watcher, self._position, self._process = watcher, position, os.getpid()
        self.seconds: collections.Counter[Sample] = collections.Counter()
        #: While nbperf itself is at work.
        self.paused = False
        self._sockets: tuple[socket.socket, ...] = ()
        self._worker_s = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            if sys.platform == "linux":
                self._sockets = tuple(map(exits.enter_context, socket.socketpair(type=socket.SOCK_DGRAM)))
                for each in self._sockets:
                    each.setblocking(False)
                for kind in loading.FETCHERS:
                    self._watcher.patches.wrap(kind, "fetch", self._in_workers)
            exits.callback(self._receive)
            exits.enter_context(ticks.ticking(self._on_tick))
            yield

    def _add(self, sample: Sample, seconds: float) -> None:
        if len(self.seconds) < _MOST_KINDS or sample in self.seconds:
            self.seconds[sample] += seconds  # type: ignore[assignment]

    def _on_tick(self, frame: FrameType, seconds: float) -> None:
        activities = self._watcher.activities
        activity = activities[-1][0] if activities else None
        if not self.paused and activity in (None, watch.FETCH, watch.PREPARE, watch.CLOSURE):
            loads = activity in (watch.FETCH, watch.PREPARE)
            self._add(_sample(LOADING if loads else OUTSIDE, self._position(frame), frame), seconds)
            if loads:
                self._receive()

    def _receive(self) -> None:
        with contextlib.suppress(OSError):
            while self._sockets:
                for sample, seconds in pickle.loads(self._sockets[0].recv(2**17)):
                    self._add(sample, seconds)

    def _in_workers(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        """A forked worker has a copy of this sampler, and of its end of the sockets."""

        @functools.wraps(fetch)
        def sampled(*args: Any) -> Any:
            if os.getpid() == self._process or self._worker_s > _WORKER_S:
                return fetch(*args)
            found: collections.Counter[Sample] = collections.Counter()
            top = sys._getframe()
            ticks.in_forked_child()
            with ticks.ticking(lambda frame, seconds: found.update({_sample(WORKER, (), frame, top): seconds})):
                batch = fetch(*args)
            self._worker_s += max(found.total(), _WORKER_S / 1000)
            with contextlib.suppress(OSError):
                found and self._sockets[1].send(pickle.dumps(found.most_common(32)))
            return batch

        return sampled

    def where(self, keep: Callable[[Sample], bool]) -> Iterable[tuple[Sample, float]]:
        return [(sample, seconds) for sample, seconds in list(self.seconds.items()) if keep(sample)]
