"""Starts the command line, for `python -m kernelfuzz` and for the `kernelfuzz` script."""

import gc
import sys


def main() -> None:
    # torch is a million objects that never die. Searching them as they load takes a second.
    gc.set_threshold(50_000)
    try:
        from kernelfuzz._cli.main import main as commands
    except ImportError as error:  # Python would exit with 1, which stands for findings
        print(f"kernelfuzz: the installation is incomplete: {error}", file=sys.stderr)
        sys.exit(2)
    commands(prog_name="kernelfuzz")


if __name__ == "__main__":
    main()
