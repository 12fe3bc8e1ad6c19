"""`kernelfuzz mutate`. Like the other commands, it imports its work late."""

import sys
from pathlib import Path
from typing import Any

import click

from kernelfuzz._cli import options as shared

_SOURCE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("op")
@click.argument("more_sources", nargs=-1, type=_SOURCE, metavar="")
@shared.target
@shared.like
@click.option(
    "--source",
    "sources",
    multiple=True,
    type=_SOURCE,
    metavar="FILE...",
    help="Mutate only these. Default: every file whose kernels run.",
)
@shared.seed
@click.option(
    "--cases",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="How many the target has to pass unmutated. Mutants are tried on these.",
)
@shared.seconds("The most that one mutant's cases may take. Default: 10.")
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Try N random mutants.")
@click.option("--only", multiple=True, metavar="ID", help="Try only this mutant. Repeatable.")
@shared.shard
@click.option("-v", "verbose", is_flag=True, help="Also show the mutants that were killed.")
@click.option("--json", type=shared.FILE, help="Write every mutant's fate, and the coverage.")
def mutate(
    sources: tuple[Path, ...], more_sources: tuple[Path, ...], seconds: float | None, **options: Any
) -> None:
    """Plant faults in a target's Triton kernels, and count how many the fuzzer finds.

    Mutants exist in memory only, and run in Triton's interpreter.
    Exit status: 0 all killed, 1 some were not, 2 usage or set-up error.
    """
    if more_sources and not sources:
        raise click.UsageError(f"unexpected argument {more_sources[0]}: files follow --source")
    if options["shard"].count > 1 and options["seed"] is None:
        raise click.UsageError("shards have to agree on a --seed")
    from kernelfuzz._tools.mutation.command import mutate

    sys.exit(mutate(sources=(*sources, *more_sources), seconds=seconds or 10, **options))
