"""`kernelfuzz tuned`. Like the other commands, these import their work late."""

import math
import sys
from pathlib import Path
from typing import Any

import click

from kernelfuzz._corpus.folders import DEFAULT
from kernelfuzz._search.budget import BUDGETS, Budget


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
    from kernelfuzz._tuned.check import check

    sys.exit(check(paths, strict))


@tuned.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("op")
@click.option("--family", help="Take only this GEMM's tables from a folder, such as GEMM-A8W8.")
@click.option("--target", default="bundled", show_default=True, metavar="T")
@click.option("--device", metavar="cpu|cuda[:N]")
@click.option("--seed", type=click.IntRange(min=0))
@click.option("--cases", type=click.IntRange(min=1))
@click.option("--time", "seconds", type=click.FloatRange(min=0, min_open=True), metavar="SECONDS")
@click.option("--corpus", type=click.Path(file_okay=False, path_type=Path), default=DEFAULT)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("-x", "stop_at_first", is_flag=True)
def fuzz(cases: int | None, seconds: float | None, **options: Any) -> None:
    """Fuzz a GEMM on the shapes of a table or folder. The options are those of `run`."""
    if seconds and (cases or math.isnan(seconds)):
        raise click.UsageError("give --cases or a number for --time, not both")
    budget = Budget(cases=cases) if cases else Budget(wall_seconds=seconds) if seconds else None
    from kernelfuzz._tuned.fuzz import fuzz

    sys.exit(fuzz(budget=budget or BUDGETS["default"], **options))
