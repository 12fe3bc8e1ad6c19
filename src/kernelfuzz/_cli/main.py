"""The command line. The commands import their work late, so that --help answers at once."""

import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from kernelfuzz._cli import options as shared
from kernelfuzz._cli.mutate import mutate
from kernelfuzz._cli.streams import forgiving_stderr, forgiving_stdout
from kernelfuzz._cli.tuned import tuned
from kernelfuzz._core import interrupts
from kernelfuzz._core.errors import SetupError, one_line


class _Commands(click.Group):
    def add_command(self, command: click.Command, name: str | None = None) -> None:
        command.short_help = (command.help or "").partition("\n")[0]  # click would cut it short
        super().add_command(command, name)

    def main(self, *args: Any, **options: Any) -> Any:
        """Python and click exit with 1 for any trouble, but here that has to mean findings."""
        with interrupts.caught(), forgiving_stderr():
            try:
                with forgiving_stdout():
                    return super().main(*args, **options)
            except SetupError as error:
                _fail(str(error))
            except ImportError as error:
                _fail(f"the installation is incomplete: {one_line(error)}")
            except Exception as error:
                traceback.print_exc()
                _fail(f"internal error: {one_line(error)}")

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        try:
            return super().make_context(*args, **options)
        except KeyboardInterrupt:
            sys.exit(130)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except click.ClickException as error:
            message = error.format_message()
            if context.invoked_subcommand == "run" and "unexpected extra argument" in message:
                message += "; a target goes after --target"
            raise SetupError(message) from error
        except (EOFError, BrokenPipeError) as error:  # click takes these for the user's leaving
            raise RuntimeError(one_line(error)) from error
        except KeyboardInterrupt:
            sys.exit(130)


def _fail(message: str) -> NoReturn:
    click.echo(f"kernelfuzz: {message if message.isprintable() else repr(message)[1:-1]}", err=True)
    sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelfuzz")
def main() -> None:
    """Fuzz the GPU kernels of LLM inference against exact oracles.

    Exit status: 0 clean, 1 findings, 2 any other trouble, 130 interrupted.
    """


main.add_command(mutate)
main.add_command(tuned)


@main.command("list")
@click.argument("op", required=False)
def list_(op: str | None) -> None:
    """Show operations, targets and devices, and what cannot run here.

    With OP, show that operation's arguments, options, terms and targets.
    """
    from kernelfuzz._cli import commands

    if op is None:
        commands.list_everything()
    else:
        commands.list_one(op)


@main.command()
@click.argument("op")
@shared.target
@shared.like
@shared.device
@shared.seed
@shared.shard
@shared.budget
@shared.corpus
@shared.outputs
@shared.alpha
@shared.stop_at_first
@shared.sanitize
@shared.verbose
def run(**options: Any) -> None:
    """Fuzz a target, and shrink and save what fails.

    OP is an operation from `kernelfuzz list`. With --like, it is a torch reference instead.
    """
    from kernelfuzz._tools.run import run

    sys.exit(run(**options))


@main.command()
@click.argument("reference")
@click.option("--like", required=True, metavar="EXAMPLE", help="An example call, as for `run`.")
@click.option("--fixed", multiple=True, metavar="NAME", help="As for `run`.")
def describe(reference: str, like: str, fixed: tuple[str, ...]) -> None:
    """Print what is inferred from a reference and an example, as an operation to edit."""
    from kernelfuzz._tools.like import definition

    print(definition(reference, like, fixed))


@main.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@shared.operations
@shared.reference
@shared.target
@shared.device
@shared.outputs
@shared.alpha
@shared.sanitize
def replay(**options: Any) -> None:
    """Run saved cases: files or folders, or else your corpus and those that ship.

    Without --target, each case runs on the project's targets for its operation, if there are any.
    """
    from kernelfuzz._cli.replay import replay

    source = click.get_current_context().get_parameter_source("target")
    sys.exit(replay(target_given=source is not ParameterSource.DEFAULT, **options))


@main.command()
@click.argument("case", type=click.Path(path_type=Path))
@click.option("--script", is_flag=True, help="Print a stand-alone reproducer instead.")
@click.option("--target", metavar="T", help="For the script. Default: the one that failed.")
@shared.operations
@shared.reference
def show(case: Path, script: bool, target: str | None) -> None:
    """Describe a saved case."""
    from kernelfuzz._cli import saved

    saved.show(case, script, target)


@main.command()
@click.argument("op")
@click.argument("a")
@click.argument("b")
@shared.like
@shared.device
@shared.seed
@shared.budget
@shared.corpus
@shared.outputs
@shared.alpha
@shared.stop_at_first
def diff(**options: Any) -> None:
    """Run targets A and B on the same cases: identical, both right, or which is wrong."""
    from kernelfuzz._tools.compare.diff import diff

    sys.exit(diff(**options))


@main.command()
@click.argument("paths", nargs=-1, required=True, metavar="REPORT...", type=shared.FILE)
@shared.outputs
def compare(**options: Any) -> None:
    """Line up JSON reports of the same seed or corpus from different devices."""
    from kernelfuzz._tools.compare.lineup import compare

    sys.exit(compare(**options))


@main.command()
@click.argument("paths", nargs=-1, required=True, metavar="REPORT...", type=shared.FILE)
@click.option("--html", "page", required=True, type=shared.FILE, help="The page to write.")
def report(**options: Any) -> None:
    """Make one page of JSON reports."""
    from kernelfuzz._cli import commands

    commands.write_page(**options)


@main.command()
@click.option("--base", metavar="REF", help="Check the targets that are touched since this commit.")
@click.option("--all", "everything", is_flag=True, help="Check every target.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="D",
    help="Default: one GPU of each model, if any.",
)
@click.option("--seed", type=click.IntRange(min=0), help="Default: one that follows from HEAD.")
@shared.seconds("For fuzzing, in place of the budget in pyproject.toml.")
@click.option("-n", "workers", type=click.IntRange(min=1), default=1, help="Local xdist workers.")
@click.option("--tx", "hosts", multiple=True, metavar="SPEC", help="Check on this xdist host.")
@click.option("--junit", "junit_path", type=shared.FILE, help="Write JUnit XML.")
@click.option("--markdown", "markdown_path", type=shared.FILE, help="Write a summary.")
@shared.outputs
@shared.alpha
def gate(everything: bool, **options: Any) -> None:
    """Replay and fuzz the targets in pyproject.toml that a change touches."""
    if everything == (options["base"] is not None):
        raise click.UsageError("give --base REF, or else --all")
    if options["hosts"] and (options["devices"] or options["workers"] > 1):
        raise click.UsageError("each --tx host uses its own device, so leave out --device and -n")
    from kernelfuzz._tools.gate.command import gate

    sys.exit(gate(**options))


@main.command("import")
@click.argument("op")
@click.argument(
    "paths", nargs=-1, required=True, metavar="FILE...", type=click.Path(path_type=Path)
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=shared.assignments,
    metavar="ARGUMENT=VALUE",
    help="A number for all rows, a list, or the name of a tensor in the file.",
)
@click.option("--ignore", "ignored", multiple=True, metavar="NAME", help="Leave this tensor out.")
@click.option("--cast", is_flag=True, help="Convert a tensor of another dtype to the usual one.")
@shared.like
@shared.target
@shared.device
@shared.corpus
@shared.outputs
@shared.alpha
def import_(**options: Any) -> None:
    """Turn .safetensors, .npy, .npz and .pt files into cases, and shrink those that fail."""
    from kernelfuzz._tools.real.importing import import_dumps

    sys.exit(import_dumps(**options))
