"""Starts the command line, for `python -m kernelfuzz` and for the `kernelfuzz` script."""

import atexit
import contextlib
import gc
import os
import sys


def main() -> None:
    # torch is a million objects that never die. Searching them as they load takes a second.
    gc.set_threshold(50_000)
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # the first to be registered is the last to run
    try:
        from kernelfuzz._cli.main import main as commands
    except ImportError as error:  # Python would exit with 1, which stands for findings
        print(f"kernelfuzz: the installation is incomplete: {error}", file=sys.stderr)
        sys.exit(2)
    try:
        commands(prog_name="kernelfuzz")
    except SystemExit as leaving:
        statuses += [leaving.code] if isinstance(leaving.code, int) else []
        raise


def _leave(statuses: list[int]) -> None:
    """Taking those objects down one by one would take most of another second."""
    for status in statuses:
        with contextlib.suppress(OSError):  # Python's own exit reports a failure to write
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


if __name__ == "__main__":
    main()
