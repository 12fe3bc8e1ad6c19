"""The options that several commands share."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelfuzz._core.imports import import_source
from kernelfuzz._engine.corpus.folders import default_corpus
from kernelfuzz._engine.search.budget import BUDGETS, DEFAULT_ALPHA, Budget, Shard
from kernelfuzz._report.outputs import Outputs

Command = Callable[..., None]
FILE = click.Path(dir_okay=False, path_type=Path)


def _a_number(context: click.Context, parameter: click.Parameter, value: float | None) -> Any:
    if value is not None and math.isnan(value):
        raise click.BadParameter("nan is not a number")
    return value


def _a_shard(context: click.Context, parameter: click.Parameter, value: str) -> Shard:
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} should be I/N, with I from 1 to N")
    return Shard(int(match[1]), int(match[2]))


def _imported(context: click.Context, parameter: click.Parameter, sources: list[str]) -> None:
    for source in sources:
        import_source(source)


def assignments(context: click.Context, parameter: click.Parameter, values: list[str]) -> Any:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} should be ARGUMENT=VALUE")
    return dict(value.split("=", 1) for value in values)


target = click.option(
    "--target",
    default="bundled",
    show_default=True,
    metavar="T",
    help="A name from `kernelfuzz list`, module:function or file.py:function.",
)
operations = click.option(
    "--operations",
    multiple=True,
    callback=_imported,
    expose_value=False,
    metavar="FILE",
    help="A file or module that defines your own operations.",
)


def _starting_a_server(context: click.Context, option: object, device: str | None) -> str | None:
    from kernelfuzz._engine.execute.servers import start_before_torch

    if not context.resilient_parsing:  # as for a shell's completion
        start_before_torch(device)
    return device


device = click.option(
    "--device",
    metavar="cpu|cuda[:N]",
    callback=_starting_a_server,
    help="Default: the first GPU, if any.",
)
seed = click.option(
    "--seed", type=click.IntRange(min=0), help="Default: a new one, which is printed."
)
shard = click.option(
    "--shard", default="1/1", callback=_a_shard, metavar="I/N", help="One of N parts of a seed."
)
corpus = click.option(
    "--corpus",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_corpus,
    help="Where cases are saved. Default: the corpus in pyproject.toml, or else ./corpora.",
)
alpha = click.option(
    "--alpha",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=_a_number,
    default=DEFAULT_ALPHA,
    help="The chance that the whole run accuses a correct sampler. Default: 1e-6.",
)
stop_at_first = click.option(
    "-x", "stop_at_first", is_flag=True, help="Stop after the first finding is saved."
)
sanitize = click.option(
    "--sanitize", is_flag=True, help="Also run cases under compute-sanitizer, on an NVIDIA GPU."
)
verbose = click.option(
    "-v", "--verbose", is_flag=True, help="Count the cases of each family, shape and layout."
)


def seconds(help: str) -> Callable[[Command], Command]:
    positive = click.FloatRange(min=0, min_open=True)
    return click.option(
        "--time", "seconds", type=positive, callback=_a_number, metavar="SECONDS", help=help
    )


def budget(command: Command) -> Command:
    @click.option("--cases", type=click.IntRange(min=1), help="Stop after this many cases.")
    @seconds("Stop then, within 10 s more. Default: 30 s of searching or 10,000 cases.")
    @functools.wraps(command)
    def with_budget(cases: int | None, seconds: float | None, **options: Any) -> None:
        given = Budget(cases=cases or math.inf, wall_seconds=seconds or math.inf, strict=True)
        command(budget=given if cases or seconds else BUDGETS["default"], **options)

    return with_budget


def outputs(command: Command) -> Command:
    @click.option("--json", type=FILE, help="Write a report.")
    @click.option("--html", type=FILE, help="Write a page, with a picture of each finding.")
    @functools.wraps(command)
    def with_outputs(json: Path | None, html: Path | None, **options: Any) -> None:
        command(outputs=Outputs(json and json.absolute(), html and html.absolute()), **options)

    return with_outputs


def _with_example(command: Command) -> Command:
    example = "An example call: a function that returns its arguments, a dump or a saved case."
    held = "An argument or axis to hold as the example has it."
    command = click.option("--fixed", multiple=True, metavar="NAME", help=held)(command)
    return click.option("--like", metavar="EXAMPLE", help=example)(command)


def like(command: Command) -> Command:
    """With --like, OP names a torch reference, and the operation is inferred from that."""

    @functools.wraps(command)
    def with_like(op: str, like: str | None, fixed: tuple[str, ...], **options: Any) -> None:
        if like or fixed:
            from kernelfuzz._tools.like import inferred_lines, open_any

            inferred = open_any(op, like, fixed)
            print(inferred_lines(inferred), flush=True)
            op = inferred.name
        command(op=op, **options)

    return _with_example(with_like)


def reference(command: Command) -> Command:
    """For the cases of an inferred operation, since a case file never names code."""

    @click.option("--reference", metavar="R", help="The torch reference that the case is of.")
    @functools.wraps(command)
    def with_reference(
        reference: str | None, like: str | None, fixed: tuple[str, ...], **options: Any
    ) -> None:
        if reference:
            from kernelfuzz._tools.like import open_any

            cases = [path for path in options.get("paths", [options.get("case")]) if path.is_file()]
            if not like and len(cases) != 1:
                raise click.UsageError(
                    "give --like too, or else one case, which is then the example"
                )
            open_any(reference, like or str(cases[0]), fixed)
        elif like or fixed:
            raise click.UsageError("--like and --fixed go with --reference")
        command(**options)

    return _with_example(with_reference)
