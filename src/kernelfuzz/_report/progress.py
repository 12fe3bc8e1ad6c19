"""The line that shows a run's progress, on a terminal only."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kernelfuzz._core.report import Report
from kernelfuzz._engine.search.budget import Budget
from kernelfuzz._report.text import printable


@contextmanager
def progress(budget: Budget) -> Iterator[Callable[[Report, str], None]]:
    console = Console(soft_wrap=True)
    if not console.is_terminal:
        yield lambda report, activity: None
        return
    columns = (SpinnerColumn(), BarColumn(20), TimeElapsedColumn())
    text = TextColumn("{task.description}", markup=False)
    with Progress(*columns, text, console=console, transient=True) as display:
        task, started = display.add_task("starting", total=1), time.monotonic()

        def update(report: Report, activity: str) -> None:
            seconds = min(budget.seconds, budget.wall_seconds)
            done = max(report.cases / budget.cases, (time.monotonic() - started) / seconds)
            state = f"{report.cases:,} cases, {len(report.findings)} found; {printable(activity)}"
            display.update(task, completed=min(done, 0.99), description=state)

        yield update
