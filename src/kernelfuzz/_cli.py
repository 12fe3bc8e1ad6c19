"""The command line. The commands import their work late, so that --help answers at once."""

import math
import signal
import sys
from pathlib import Path
from typing import Any

import click

from kernelfuzz._corpus.folders import DEFAULT
from kernelfuzz._errors import SetupError
from kernelfuzz._search.budget import BUDGETS, DEFAULT_ALPHA, Budget
from kernelfuzz._tuned.cli import tuned


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI timeout is a Ctrl-C
        try:
            return super().invoke(context)
        except (SetupError, click.UsageError) as error:
            message = error.format_message() if isinstance(error, click.UsageError) else str(error)
            click.echo(
                f"kernelfuzz: {message if message.isprintable() else repr(message)[1:-1]}", err=True
            )
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


def _a_number(context: click.Context, parameter: click.Parameter, value: float | None) -> Any:
    if value is not None and math.isnan(value):
        raise click.BadParameter("nan is not a number")
    return value


_TARGET_HELP = "A name from `kernelfuzz list`, module:function or file.py:function."
_target = click.option(
    "--target", default="bundled", show_default=True, metavar="T", help=_TARGET_HELP
)
_device = click.option("--device", metavar="cpu|cuda[:N]", help="Default: the first GPU, if any.")
_json = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write a report."
)
_alpha = click.option(
    "--alpha",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=_a_number,
    default=DEFAULT_ALPHA,
    help="The chance that the whole run accuses a correct sampler. Default: 1e-6.",
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelfuzz")
def main() -> None:
    """Fuzz the GPU kernels of LLM inference against exact oracles.

    Exit status: 0 clean, 1 findings, 2 usage or set-up error.
    """


main.add_command(tuned)


@main.command("list")
def list_() -> None:
    """Show operations, targets and devices, and what cannot run here."""
    from kernelfuzz import _commands

    _commands.list_everything()


@main.command()
@click.argument("op")
@_target
@_device
@click.option("--seed", type=click.IntRange(min=0), help="Default: a new one, which is printed.")
@click.option("--cases", type=click.IntRange(min=1), help="Stop after this many cases.")
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(min=0, min_open=True),
    callback=_a_number,
    metavar="SECONDS",
    help="Stop then, but finish a finding in hand. Default: 30 s of searching or 10,000 cases.",
)
@click.option(
    "--corpus",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT,
    show_default=True,
    help="Where findings are saved.",
)
@_json
@_alpha
@click.option("-x", "stop_at_first", is_flag=True, help="Stop after the first finding is saved.")
def run(cases: int | None, seconds: float | None, **options: Any) -> None:
    """Fuzz a target, and shrink and save what fails."""
    if cases and seconds:
        raise click.UsageError("give --cases or --time, not both")
    budget = (
        Budget(cases=cases)
        if cases
        else Budget(wall_seconds=seconds)
        if seconds
        else BUDGETS["default"]
    )
    from kernelfuzz import _commands

    sys.exit(_commands.run(budget=budget, **options))


@main.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@_target
@_device
@_json
@_alpha
def replay(**options: Any) -> None:
    """Run saved cases: files or folders, or else ./corpora and those that ship."""
    from kernelfuzz import _commands

    sys.exit(_commands.replay(**options))


@main.command()
@click.argument("case", type=click.Path(path_type=Path))
@click.option("--script", is_flag=True, help="Print a stand-alone reproducer instead.")
@click.option("--target", metavar="T", help="For the script. Default: the one that failed.")
def show(case: Path, script: bool, target: str | None) -> None:
    """Describe a saved case."""
    from kernelfuzz import _commands

    _commands.show(case, script, target)
