"""What a run or a replay found."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from kernelfuzz._core.errors import Kind
from kernelfuzz._core.outcome import Outcome, Result
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.verdict import Power, Sharpness

_REASONS = 8  # a target's messages may all differ, and a long run must not grow with them
_RESULTS = 50_000


@dataclass(frozen=True)
class Original:
    """The input that first failed, before it was shrunk."""

    message: str
    inputs: dict[str, str]
    case: str = ""  # its file, unless it is very large


@dataclass
class Finding:
    kind: Kind
    cause: str
    message: str
    op: str
    target: str
    device: str
    inputs: dict[str, str]
    output: str = ""  # all outputs in one line, which is what an older report has
    case: str = ""  # its file, unless that could not be written
    count: int = 1  # failing cases that were put down to it
    failures: int = 1  # of `runs` in a fresh process; no runs means that there was no time
    runs: int = 1
    replayed: bool = False  # a stored case showed it
    known: str = ""  # why the gate tolerates it
    picture: Picture | None = None
    definition: str = ""  # the module that defines the operation, if it is a user's
    outputs: dict[str, str] = field(default_factory=dict)  # by name, with what was expected
    detail: str = ""  # how the value is wrong
    options: list[str] = field(default_factory=list)  # that name it, if it was inferred
    hint: str = ""  # at the likely cause
    source: str = ""  # of the input that first failed: a seed's case, a dump or a saved case
    original: Original | None = None  # unless shrinking left it as it was
    test: list[str] = field(default_factory=list)  # pytest's arguments, if only it has the target
    configs: dict[str, str] = field(default_factory=dict)  # of its autotuned kernels
    sanitize: bool = False  # its case shows it only if compute-sanitizer is asked for

    @property
    def replay(self) -> str:
        return self.replay_of(self.case)

    def replay_of(self, case: str) -> str:
        """The command that runs a case file on this target, or "" without a file."""
        if not case:
            return ""
        if self.test:
            options = [f"--fuzz-replay={case}", f"--fuzz-device={self.device}"]
            return shlex.join(["pytest", *self.test, *options])
        case = f"./{case}" if case.startswith("-") else case
        words = ["kernelfuzz", "replay", case, "--target", self.target, "--device", self.device]
        words += ["--sanitize"] * self.sanitize
        return shlex.join(
            [*words, *self.options, *["--operations", self.definition] * bool(self.definition)]
        )


@dataclass
class Report:
    op: str | None  # a replay may span several
    target: str
    device: str
    environment: Mapping[str, str] = field(default_factory=dict)
    seed: int | None = None
    cases: int = 0  # that were judged
    failed: int = 0
    findings: list[Finding] = field(default_factory=list)
    refusals: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    coverage: Counter[str] = field(default_factory=Counter)
    power: dict[str, float] | None = None
    sharpness: Sharpness | None = None
    seconds: float = 0
    compile_seconds: float = 0
    interrupted: bool = False
    shard: str = ""  # "I/N"
    worker: str = ""  # of pytest-xdist
    name: str = ""  # of the gate's entry
    replayed: int = 0  # of the cases
    mended: list[str] = field(default_factory=list)  # known cases that no longer fail
    results: dict[str, Result] = field(default_factory=dict)  # by operation and key
    unreached: list[str] = field(default_factory=list)  # the target's lines and configurations
    _biases: Counter[float] = field(default_factory=Counter, init=False)

    def count(self, outcome: Outcome, families: Iterable[str], key: str = "") -> None:
        """With a `key`, the case is recorded for comparing."""
        if outcome.skipped:
            _tally(self.skipped, outcome.skipped)
            return
        self.cases += 1
        self.failed += outcome.fault is not None
        if outcome.refusal:
            _tally(self.refusals, outcome.refusal)
            families = [*(f for f in families if not f.startswith("layout:")), "layout: packed"]
        self.coverage.update(families)
        if outcome.sharpness:
            self.sharpness = outcome.sharpness.plus(self.sharpness or Sharpness())
        if outcome.power:
            self._count_power(outcome.power)
        if key and len(self.results) < _RESULTS:
            result, fault = outcome.result or Result(""), outcome.fault
            self.results[key] = replace(
                result, fault=f"{fault.kind}: {fault.cause}" if fault else ""
            )

    def _count_power(self, power: Power) -> None:
        draws = power.draws + (self.power["draws"] if self.power else 0)
        if power.bias < 1:
            self._biases[float(f"{power.bias:.2g}")] += 1
        biases = list(self._biases.elements()) or [1.0]
        sharpness = {"smallest_bias": min(biases), "median_bias": median(biases)}
        self.power = {"draws": draws, "cases": self._biases.total(), **sharpness}

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.known]

    @property
    def coverage_by_group(self) -> dict[str, dict[str, int]]:
        groups: dict[str, dict[str, int]] = {}
        for family in sorted(self.coverage, key=lambda f: (f.partition(": ")[0], _natural(f))):
            group, _, name = family.partition(": ")
            groups.setdefault(group, {})[name] = self.coverage[family]
        return groups


def exit_status(reports: Sequence[Report]) -> int:
    if any(report.errors for report in reports):
        return 2
    if any(report.new_findings for report in reports):
        return 1
    if any(report.interrupted for report in reports):
        return 130
    return 0 if all(report.cases for report in reports) else 2


def _natural(family: str) -> tuple[int, str]:
    name = family.partition(": ")[2]
    return (len(name) if name[:1].isdigit() else 99), name


def _tally(reasons: Counter[str], reason: str) -> None:
    reasons[reason if reason in reasons or len(reasons) < _REASONS else "other reasons"] += 1
