"""Ctrl-C, SIGTERM and SIGHUP all ask a run to stop, and none may cost it a finding.

An exception that can strike between any two lines would lose a failure on its way into a report.
So once a run has something to lose, a signal is only noted, and `check` raises KeyboardInterrupt
at the places that are ready for one.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A run that has not stopped so long after one signal is stuck, and the next one stops it at once.
_STUCK_SECONDS = 10


@dataclass
class _State:
    deferred: bool = False
    requested_at: float | None = None


_state = _State()


@contextmanager
def caught() -> Iterator[None]:
    """Handle the signals in this block. One that is ignored, as under nohup, stays ignored."""
    global _state
    outer, _state = _state, _State()
    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, _handle) for n in ours if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _state = outer


def _handle(number: int, frame: object) -> None:
    first = _state.requested_at
    request()
    if first is None and not _state.deferred:
        raise KeyboardInterrupt
    if first is not None and time.monotonic() - first > _STUCK_SECONDS:
        raise KeyboardInterrupt


def request() -> None:
    """Ask the run to stop at its next `check`."""
    if _state.requested_at is None:
        _state.requested_at = time.monotonic()


def requested() -> bool:
    return _state.requested_at is not None


def defer(deferred: bool = True) -> None:
    """From now on, a signal waits for the next `check`."""
    _state.deferred = deferred


def check() -> None:
    if requested():
        raise KeyboardInterrupt
