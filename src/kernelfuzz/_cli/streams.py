"""A closed pipe or a full disk behind stdout must not cost a run its cases and reports."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from kernelfuzz._core import interrupts
from kernelfuzz._core.errors import SetupError


class _Forgiving:
    """A text stream that notes its first failure, and from then on writes to nowhere."""

    def __init__(self, stream: TextIO, on_failure: Callable[[], None] = lambda: None) -> None:
        self._stream, self._on_failure = stream, on_failure
        self.failure = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            self.write(text.encode("ascii", "backslashreplace").decode())
        except OSError as error:
            self._fail(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.failure = self.failure or error.strerror or str(error)
        # Python flushes once more as it exits, and would change the status if that failed.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self._stream.fileno())
        os.close(nowhere)
        self._on_failure()


@contextmanager
def forgiving_stderr() -> Iterator[None]:
    with redirect_stderr(sys.stderr and _Forgiving(sys.stderr)):  # it is None if it was closed
        yield


@contextmanager
def forgiving_stdout() -> Iterator[None]:
    """Losing it stops a run as Ctrl-C does, and is an error once the run has written its files."""
    if sys.stdout is None:
        raise SetupError("cannot write to stdout: it is closed")
    stream = _Forgiving(sys.stdout, interrupts.request)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        stream.flush()
        if stream.failure:
            raise SetupError(f"cannot write to stdout: {stream.failure}")
