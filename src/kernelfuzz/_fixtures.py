"""What the plugin's fixtures do."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pytest

from kernelfuzz._corpus.folders import DEFAULT
from kernelfuzz._errors import SetupError, unknown
from kernelfuzz._execute.devices import resolve_device
from kernelfuzz._execute.worker import Worker
from kernelfuzz._operations import find_operation
from kernelfuzz._plugin import SUMMARY
from kernelfuzz._report import text
from kernelfuzz._report.model import Report
from kernelfuzz._search.budget import BUDGETS
from kernelfuzz._search.campaign import fuzz
from kernelfuzz._search.replay import Replayer
from kernelfuzz._targets import Unavailable, name_of

Target = str | Callable[..., Any]


class Session(ExitStack):
    """One pytest process's settings, and the worker that its replays share."""

    def __init__(self, session: pytest.Session) -> None:
        super().__init__()
        self.options = session.config.option
        with _as_test_outcome():
            self.device = resolve_device(self.options.fuzz_device)
            if not 0 < self.options.fuzz_alpha < 1:
                raise SetupError("--fuzz-alpha should lie between 0 and 1")
        self.corpus = Path(
            os.path.relpath(self.options.fuzz_corpus or session.config.rootpath / DEFAULT)
        )
        # Half of the false-alarm budget goes to the tests, which every xdist worker collects in
        # full, and half to the workers' replays.
        self.alpha_per_test = self.options.fuzz_alpha / 2 / len(session.items)
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        self.replayer = self.enter_context(
            Replayer(self.device, self.options.fuzz_alpha / 2 / workers)
        )

    def __enter__(self) -> Self:
        return self

    def for_test(self, item: pytest.Item) -> "Fixtures":
        return Fixtures(self, item)


@dataclass
class Fixtures:
    session: Session
    item: pytest.Item
    _runs: int = 0

    def fuzz(self, op: str, target: Target = "bundled", *, budget: str = "default") -> None:
        __tracebackhide__ = True
        session, options = self.session, self.session.options
        self._runs += 1
        alpha = session.alpha_per_test / (self._runs * (self._runs + 1))
        seed = secrets.randbits(32) if options.fuzz_seed is None else options.fuzz_seed
        with _as_test_outcome():
            if budget not in BUDGETS:
                raise unknown("budget", budget, BUDGETS)
            with Worker(find_operation(op), _name(target), session.device, alpha) as worker:
                report = fuzz(worker, seed, BUDGETS[options.fuzz_budget or budget], session.corpus)
        lines = [text.heading(report), *(f"  {line}" for line in text.summary(report).splitlines())]
        if options.verbose > 0:
            lines.append(text.coverage_text(report))
        self.item.user_properties.append((SUMMARY, "\n".join(lines)))
        if report.interrupted:
            print(*map(text.finding_text, report.findings), sep="\n\n")
            raise KeyboardInterrupt
        _fail_on_findings(report, text.heading(report))
        if not report.cases:
            pytest.fail(f"nothing was checked\n{text.summary(report)}", pytrace=False)

    def replay(self, case: str | os.PathLike[str], target: Target = "bundled") -> None:
        __tracebackhide__ = True
        with _as_test_outcome():
            report = Report(None, _name(target), self.session.device)
            self.session.replayer.replay(Path(case), report.target, report)
        _fail_on_findings(report, f"{case} fails")
        if report.skipped:
            pytest.skip(next(iter(report.skipped)))


def _name(target: Target) -> str:
    return target if isinstance(target, str) else name_of(target)


def _fail_on_findings(report: Report, heading: str) -> None:
    if report.findings or report.errors:
        errors = [f"kernelfuzz: {error}" for error in report.errors]
        pytest.fail(
            "\n\n".join([heading, *map(text.finding_text, report.findings), *errors]), pytrace=False
        )


@contextmanager
def _as_test_outcome() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    except SetupError as error:
        raise pytest.fail.Exception(f"kernelfuzz: {error}", pytrace=False) from None
