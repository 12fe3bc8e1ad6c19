"""The pytest plugin. It is part of every pytest run, so the engine is imported only when used."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from kernelfuzz._search.budget import BUDGETS, DEFAULT_ALPHA

if TYPE_CHECKING:
    from kernelfuzz._fixtures import Session

SUMMARY = "kernelfuzz"  # the key of a test's summary among its user properties


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelfuzz")
    group.addoption("--fuzz-budget", choices=list(BUDGETS), help="how long each target is fuzzed")
    group.addoption("--fuzz-seed", type=int, help="default: a new one for each test")
    group.addoption("--fuzz-device", help="cpu, cuda or cuda:N; default: the first GPU, if any")
    group.addoption("--fuzz-corpus", help="where findings are saved; default: corpora in rootdir")
    group.addoption(
        "--fuzz-alpha",
        type=float,
        default=DEFAULT_ALPHA,
        help="the chance that the whole run accuses a correct sampler; default: 1e-6",
    )


@pytest.fixture(scope="session")
def _kernelfuzz_session(request: pytest.FixtureRequest) -> Iterator["Session"]:
    from kernelfuzz._fixtures import Session

    with Session(request.session) as session:
        yield session


@pytest.fixture
def fuzz(_kernelfuzz_session: "Session", request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`fuzz(op, target="bundled", *, budget="default")` fails the test if it finds a fault."""
    return _kernelfuzz_session.for_test(request.node).fuzz


@pytest.fixture
def replay(_kernelfuzz_session: "Session", request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`replay(case, target="bundled")` fails the test if the saved case does."""
    return _kernelfuzz_session.for_test(request.node).replay


def pytest_terminal_summary(terminalreporter: Any) -> None:
    # Read from the reports, since those are what xdist brings back from its workers.
    summaries = [
        text
        for outcome in ("passed", "failed")
        for report in terminalreporter.stats.get(outcome, [])
        for name, text in getattr(report, "user_properties", [])
        if name == SUMMARY
    ]
    if summaries:
        terminalreporter.section("kernelfuzz")
        for text in summaries:
            terminalreporter.line(text)
