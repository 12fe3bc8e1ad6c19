"""`kernelfuzz tuned`. Like the other commands, these import their work late."""

import sys
from pathlib import Path
from typing import Any

import click

from kernelfuzz._cli import options as shared


@click.group()
def tuned() -> None:
    """Work with tables of tuned GEMM configurations."""


@tuned.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--strict", is_flag=True, help="Fail on notes too: misfits that aiter makes up for.")
def check(paths: tuple[Path, ...], strict: bool) -> None:
    """Report repeated rows, unreachable buckets, and tiles or splits that do not fit.

    A path is a CSV or JSON table in aiter's layout, or a folder of them.
    Exit status: 0 clean, 1 problems, 2 unreadable.
    """
    from kernelfuzz._tools.tuned.check import check

    sys.exit(check(paths, strict))


@tuned.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("op")
@click.option("--family", help="Take only this GEMM's tables from a folder, such as GEMM-A8W8.")
@shared.target
@shared.device
@shared.seed
@shared.budget
@shared.corpus
@shared.outputs
@shared.stop_at_first
def fuzz(**options: Any) -> None:
    """Fuzz a GEMM on the shapes of a table, or of a folder of tables."""
    from kernelfuzz._tools.tuned.fuzz import fuzz

    sys.exit(fuzz(**options))
