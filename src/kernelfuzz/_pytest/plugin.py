"""The pytest plugin. It is part of every pytest run, so the engine is imported only when used."""

import argparse
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from kernelfuzz._engine.search.budget import BUDGETS, DEFAULT_ALPHA, WHOLE, Shard
from kernelfuzz._pytest.collector import KEY, RUNS, SETTINGS, Collector
from kernelfuzz._pytest.stopping import STOPPER, Stopper

if TYPE_CHECKING:
    from kernelfuzz._pytest.fixtures import Fixtures, Session


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelfuzz")
    group.addoption("--fuzz-budget", choices=list(BUDGETS), help="how long each target is fuzzed")
    group.addoption("--fuzz-seed", type=int, help="default: a new one for each test")
    group.addoption("--fuzz-device", help="cpu, cuda or cuda:N; workers share out the GPUs")
    group.addoption(
        "--fuzz-corpus",
        help="where findings are saved; default: pyproject.toml's corpus, else corpora in rootdir",
    )
    group.addoption(
        "--fuzz-alpha",
        type=float,
        default=DEFAULT_ALPHA,
        help="the chance that the whole run accuses a correct sampler; default: 1e-6",
    )
    group.addoption("--fuzz-shards", type=int, default=1, help="split each fuzz test into so many")
    group.addoption("--fuzz-json", help="write a report of all runs")
    group.addoption("--fuzz-html", help="write a page, with a picture of each finding")
    group.addoption("--fuzz-replay", metavar="CASE", help="run this saved case in place of fuzzing")
    group.addoption(
        "--fuzz-sanitize", action="store_true", help="also run cases under compute-sanitizer"
    )
    group.addoption("--fuzz-gate", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.fuzz_shards < 1:
        raise pytest.UsageError("--fuzz-shards should be at least 1")
    if hasattr(config, "workerinput"):
        config.stash[SETTINGS] = config.workerinput.get(KEY)
    else:
        collector = Collector(config)
        config.pluginmanager.register(collector)
        config.stash[SETTINGS] = collector.settings
    config.stash[STOPPER] = Stopper(config)
    config.pluginmanager.register(config.stash[STOPPER])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    count = metafunc.config.option.fuzz_shards
    if count > 1 and "_kernelfuzz_shard" in metafunc.fixturenames:
        shards = [Shard(number + 1, count) for number in range(count)]
        metafunc.parametrize("_kernelfuzz_shard", shards, ids=lambda one: f"shard{one.number}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if RUNS in item.stash:
        setattr(report, KEY, item.stash[RUNS])
        item.stash[RUNS] = []
    return report


@pytest.fixture(scope="session")
def _kernelfuzz_session(request: pytest.FixtureRequest) -> Iterator["Session"]:
    from kernelfuzz._pytest.fixtures import Session

    with Session(request.session) as session:
        yield session


@pytest.fixture
def _kernelfuzz(_kernelfuzz_session: "Session", request: pytest.FixtureRequest) -> "Fixtures":
    return _kernelfuzz_session.for_test(request.node)


@pytest.fixture
def _kernelfuzz_shard() -> Shard:
    return WHOLE


@pytest.fixture
def fuzz(_kernelfuzz: "Fixtures", _kernelfuzz_shard: Shard) -> Callable[..., Any]:
    """`fuzz(op, target="bundled", *, budget="default")` fails the test if it finds a fault.

    So does `fuzz(reference, kernel, like=arguments)`, for any kernel with a torch reference.
    """
    _kernelfuzz.shard = _kernelfuzz_shard
    return _kernelfuzz.fuzz


@pytest.fixture
def replay(_kernelfuzz: "Fixtures") -> Callable[..., Any]:
    """`replay(case, target="bundled")` fails the test if the saved case does."""
    return _kernelfuzz.replay
