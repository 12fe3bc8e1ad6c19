"""What the plugin's fixtures do."""

import base64
import os
import random
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pytest

from kernelfuzz._core import interrupts
from kernelfuzz._core.case import SANITIZERS
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.report import Report
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.corpus.folders import saved_cases
from kernelfuzz._engine.execute import packing, sanitizer
from kernelfuzz._engine.execute.devices import available_devices, resolve_device
from kernelfuzz._engine.execute.targets import Unavailable, name_of
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import BUDGETS, WHOLE, Shard
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._engine.search.replay import Replayer
from kernelfuzz._ops import registry
from kernelfuzz._ops._inference.example import plain_torch
from kernelfuzz._ops._inference.wording import as_code, in_brief
from kernelfuzz._pytest.collector import KEY, RUNS, SETTINGS
from kernelfuzz._pytest.stopping import STOPPER
from kernelfuzz._report import text
from kernelfuzz._report.documents import document
from kernelfuzz._tools.like import from_example, open_any

Target = str | Callable[..., Any]


class Session(ExitStack):
    """One pytest process's settings, and the worker that its replays share."""

    def __init__(self, session: pytest.Session) -> None:
        super().__init__()
        self.options = session.config.option
        self.settings = session.config.stash[SETTINGS]
        self.worker = getattr(session.config, "workerinput", {}).get("workerid", "")
        with _as_test_outcome():
            self.device = resolve_device(self.options.fuzz_device)
            if self.options.fuzz_device in (None, "cuda") and self.device != "cpu":
                self.device = self.among(available_devices()[:-1])
            if not 0 < self.options.fuzz_alpha < 1:
                raise SetupError("--fuzz-alpha should lie between 0 and 1")
        self.corpus = self.saving_to = Path(self.settings["corpus"])
        if self.settings.get("remote"):  # the corpus is on the host that collects the reports
            self.saving_to = Path(self.enter_context(tempfile.TemporaryDirectory()))
        # Half of the false-alarm budget goes to the tests, which every xdist worker collects in
        # full, and half to the workers' replays.
        self.alpha_per_test = self.options.fuzz_alpha / 2 / len(session.items)
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        self.replayer = self.enter_context(
            Replayer(self.device, self.options.fuzz_alpha / 2 / workers)
        )

    def __enter__(self) -> Self:
        return self

    def among(self, devices: Sequence[str]) -> str:
        """xdist numbers its workers host by host, so taking turns spreads each host's evenly."""
        return devices[int(re.sub(r"\D", "", self.worker) or 0) % len(devices)]

    def for_test(self, item: pytest.Item) -> "Fixtures":
        item.stash[RUNS] = []
        item.addfinalizer(_withdraw_inferred)
        return Fixtures(self, item)


@dataclass
class Fixtures:
    session: Session
    item: pytest.Item
    shard: Shard = WHOLE
    _runs: int = 0

    def fuzz(
        self,
        op: Target,
        target: Target = "bundled",
        *,
        budget: str = "default",
        like: object = None,
        fixed: Sequence[str] = (),
        tolerance: Any = None,
    ) -> None:
        __tracebackhide__ = True
        session, options = self.session, self.session.options
        self._runs += 1
        alpha = session.alpha_per_test / (self._runs * (self._runs + 1))
        seed = self._own_seed() if options.fuzz_seed is None else options.fuzz_seed
        with _as_test_outcome(), plain_torch():
            if budget not in BUDGETS:
                raise unknown("budget", budget, BUDGETS)
            name = _name(target)
            operation = _operation(op, name, like, fixed, tolerance)
            if case := options.fuzz_replay:
                if load_case(Path(case))[0] is operation:
                    self.replay(case, name)
                else:  # a later call in this test may be the one that is meant
                    self.item.user_properties.append((KEY, f"{op}: not the case's operation"))
                return
            corpus = saved_cases(operation.name, session.corpus)
            if callable(op):  # no other test can replay them, as it exists only inside this one
                corpus = [path for path in corpus if _is_like_its_example(operation, path)]
                for path in corpus:
                    with suppress(pytest.skip.Exception):
                        self.replay(path, name)
            self.item.config.stash[STOPPER].guard()
            session.replayer.rest()  # it holds a context and memory on the GPU
            with Worker(operation, name, session.device, alpha) as worker:
                report = fuzz(
                    worker,
                    seed,
                    BUDGETS[options.fuzz_budget or budget],
                    session.saving_to,
                    shard=self.shard,
                    seed_cases=corpus,
                    sanitize=options.fuzz_sanitize,
                    extras=["checksums"] if options.fuzz_json else [],
                )
        self.send(report)
        lines = [text.heading(report), *(f"  {line}" for line in text.summary(report).splitlines())]
        if callable(op):
            lines.insert(1, text.table(in_brief(operation)))
        if options.verbose > 0:
            lines += [as_code(operation, "example")] if callable(op) else []
            lines.append(text.coverage_text(report))
        self.item.user_properties.append((KEY, "\n".join(lines)))
        if report.interrupted:  # pytest stops after this test, once that has been reported
            interrupts.request()
        _fail_on_findings(report, "\n".join(lines[: 1 + callable(op)]))
        if report.interrupted:
            pytest.skip("it was interrupted")
        if not report.cases:
            pytest.fail(f"nothing was checked\n{text.summary(report)}", pytrace=False)

    def replay(self, case: str | os.PathLike[str], target: Target = "bundled") -> None:
        __tracebackhide__ = True
        with _as_test_outcome():
            report = Report(None, _name(target), self.session.device)
            registry.offer(report.target)
            self.item.config.stash[STOPPER].guard()
            self.session.replayer.replay(Path(case), report.target, report)
            if self.session.options.fuzz_sanitize and self.session.options.fuzz_replay:
                sanitizer.require(report.device)
                for tool in SANITIZERS:
                    self.session.replayer.replay(Path(case), report.target, report, tool)
                sanitizer.conclude(report)
        self.send(report)
        _fail_on_findings(report, f"{case} fails")
        if report.skipped:
            pytest.skip(next(iter(report.skipped)))

    def send(self, report: Report) -> None:
        """Put a run into the test's report, with the case files that only this host has."""
        session, files = self.session, dict[str, str]()
        for finding in report.findings:
            defined = registry.DEFINED.get(finding.op)
            if packing.is_packed(finding.target) or (defined and not defined.source):
                finding.test = self._arguments()
            if session.saving_to != session.corpus and not finding.replayed:
                finding.case = self._attach(finding.case, files)
                if original := finding.original:
                    finding.original = replace(original, case=self._attach(original.case, files))
        report.worker = session.worker
        self.item.stash[RUNS].append({"report": document(report), "files": files})

    def _attach(self, case: str, files: dict[str, str]) -> str:
        """Returns the path that the case will have on the host that collects the reports."""
        if not case:
            return ""
        path, session = Path(case), self.session
        # The case comes last, so that it never names a file that is not there.
        parts = (path.with_name(".gitignore"), path.with_suffix(".safetensors"), path)
        for file in filter(Path.exists, parts):
            name = str(file.relative_to(session.saving_to))
            files[name] = base64.b64encode(file.read_bytes()).decode()
        return str(session.corpus / path.relative_to(session.saving_to))

    def _arguments(self) -> list[str]:
        """What makes pytest run this test alone."""
        shards = [f"--fuzz-shards={self.shard.count}"] * (self.shard != WHOLE)
        name = self.item.nodeid.partition("::")[2]
        return [f"{os.path.relpath(self.item.path)}::{name}", *shards]

    def _own_seed(self) -> int:
        """A new one for each run of pytest and each test, which its shards have in common."""
        test = re.sub(r"\bshard\d+\b", "", self.item.nodeid)
        return random.Random(f"{self.session.settings['entropy']}/{test}/{self._runs}").getrandbits(
            32
        )


def _operation(
    op: Target, target: str, like: object, fixed: Sequence[str], tolerance: Any
) -> Operation:
    if isinstance(op, str):
        if like is not None or fixed or tolerance is not None:
            raise SetupError(f"like=, fixed= and tolerance= go with a reference, not with {op!r}")
        return open_any(op, None, (), target)
    if like is None:
        raise SetupError(
            "a reference needs an example call: fuzz(reference, kernel, like=(x, ...))"
        )
    return from_example(op, like, fixed, tolerance)


def _withdraw_inferred() -> None:
    """An operation that a test infers must not stand in for its namesake in the next."""
    for name in list(registry.DEFINED):
        registry.withdraw(name)


def _name(target: Target) -> str:
    return target if isinstance(target, str) else name_of(target)


def _is_like_its_example(op: Operation, path: Path) -> bool:
    """Tests with other examples, or other references of the same name, share its folder."""
    try:
        args = load_case(path)[1].args
    except SetupError:
        return False
    single = [one for one in op.arguments if len(one.values) == 1]
    held = [one for one in single if one.fixed and one.types != (object,)]
    return all(args.get(one.name) == one.values[0] for one in held)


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
    except KeyboardInterrupt:  # pytest stops after this test, once that has been reported
        interrupts.request()
        raise pytest.skip.Exception("it was interrupted") from None
    except Unavailable as error:
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    except SetupError as error:
        raise pytest.fail.Exception(f"kernelfuzz: {error}", pytrace=False) from None
