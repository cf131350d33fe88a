"""Interrupting the main thread now and then, on Linux, to see what it is doing.

A thread that looked instead would mostly find it where it gives up the GIL. ``setitimer`` belongs to the user's
timeouts, so this is a POSIX timer with a signal that nobody else wants, and that is ignored by default.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter as clock
from types import FrameType

from nbperf._compat.dynamo import untraced

_PERIOD_NS = 7_000_000
_MONOTONIC, _TO_THREAD = 1, 4


class _Event(ctypes.Structure):
    _fields_ = [
        ("value", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("signal", "notify", "thread")),
        ("rest", ctypes.c_int * 11),
    ]


@contextlib.contextmanager
def ticking(on_tick: Callable[[FrameType, float], None]) -> Iterator[None]:
    """``on_tick`` gets the running frame, and the seconds since the last tick."""
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        yield
        return
    library, timer, event = (
        ctypes.CDLL("librt.so.1"),
        ctypes.c_void_p(),
        _Event(0, signal.SIGURG, _TO_THREAD, threading.get_native_id()),
    )
    if signal.getsignal(signal.SIGURG) != signal.SIG_DFL or library.timer_create(
        _MONOTONIC, ctypes.byref(event), ctypes.byref(timer)
    ):
        yield
        return
    # It fires once and is then set again, so a long native call is disturbed only once.
    # The first period has begun already, so a block that is shorter than one gets its share of ticks too.
    begun_ns = int(clock() * 1e9) % _PERIOD_NS
    first, once = ((ctypes.c_long * 4)(0, 0, 0, _PERIOD_NS - past) for past in (begun_ns, 0))
    last, on = clock() - begun_ns / 1e9, True

    @untraced
    def tick(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if on and frame is not None:
            with contextlib.suppress(Exception):  # It would surface on some line of the user's.
                on_tick(frame, clock() - last)
            last = clock()
            library.timer_settime(timer, 0, once, None)

    wakeup = signal.set_wakeup_fd(-1)  # An event loop that waits for this cell would never empty it.
    signal.signal(signal.SIGURG, tick)
    signal.siginterrupt(signal.SIGURG, False)
    try:
        library.timer_settime(timer, 0, first, None)
        yield
    finally:
        on = False
        library.timer_delete(timer)
        if signal.getsignal(signal.SIGURG) is tick:
            signal.signal(signal.SIGURG, signal.SIG_DFL)
        if wakeup != -1:
            signal.set_wakeup_fd(wakeup)


def in_forked_child() -> None:
    """It has inherited the handler, and no timer."""
    if sys.platform == "linux":
        signal.signal(signal.SIGURG, signal.SIG_DFL)
