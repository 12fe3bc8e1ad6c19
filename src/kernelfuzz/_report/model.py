"""What a run or a replay found, and its JSON form."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from kernelfuzz._case import Case
from kernelfuzz._corpus.folders import write_atomically
from kernelfuzz._errors import KINDS, Kind
from kernelfuzz._execute.messages import Outcome
from kernelfuzz._execute.worker import Worker
from kernelfuzz._operation import Operation, Power
from kernelfuzz._report.values import describe_args

FORMAT = 1
_REASONS = 8  # a target's messages may all differ, and a long run must not grow with them


@dataclass
class Finding:
    kind: Kind
    cause: str
    message: str
    op: str
    target: str
    device: str
    inputs: dict[str, str]
    output: str
    case: str = ""
    count: int = 1  # failing cases that were put down to it
    failures: int = 1  # of `runs` in a fresh process; no runs means that there was no time
    runs: int = 1

    @property
    def replay(self) -> str:
        case = f"./{self.case}" if self.case.startswith("-") else self.case
        words = ["kernelfuzz", "replay", case, "--target", self.target, "--device", self.device]
        return shlex.join(words)


def finding_of(op: Operation, worker: Worker, case: Case, outcome: Outcome) -> Finding:
    fault = outcome.fault
    assert fault is not None
    where = (op.name, worker.target, worker.device)
    inputs = describe_args(case, fault.row)
    return Finding(fault.kind, fault.cause, fault.message, *where, inputs, outcome.output)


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
    draws: int = 0
    biases: Counter[float] = field(default_factory=Counter)
    seconds: float = 0
    compile_seconds: float = 0
    interrupted: bool = False

    def count(self, outcome: Outcome, families: Iterable[str]) -> None:
        if outcome.skipped:
            _tally(self.skipped, outcome.skipped)
            return
        self.cases += 1
        self.failed += outcome.fault is not None
        if outcome.refusal:
            _tally(self.refusals, outcome.refusal)
            families = [*(f for f in families if not f.startswith("layout:")), "layout: packed"]
        self.coverage.update(families)
        if outcome.power:
            self._count_power(outcome.power)

    def _count_power(self, power: Power) -> None:
        self.draws += power.draws
        if power.bias < 1:
            self.biases[float(f"{power.bias:.2g}")] += 1

    @property
    def power(self) -> dict[str, float] | None:
        if not self.draws:
            return None
        biases = list(self.biases.elements()) or [1.0]
        sharpness = {"smallest_bias": min(biases), "median_bias": median(biases)}
        return {"draws": self.draws, "cases": self.biases.total(), **sharpness}

    @property
    def coverage_by_group(self) -> dict[str, dict[str, int]]:
        groups: dict[str, dict[str, int]] = {}
        for family in sorted(self.coverage, key=lambda f: (f.partition(": ")[0], _natural(f))):
            group, _, name = family.partition(": ")
            groups.setdefault(group, {})[name] = self.coverage[family]
        return groups

    @property
    def exit_status(self) -> int:
        if self.errors:
            return 2
        if self.findings:
            return 1
        return 130 if self.interrupted else 0 if self.cases else 2

    def write_json(self, path: Path) -> None:
        worst_first = sorted(self.findings, key=lambda finding: KINDS.index(finding.kind))
        document: dict[str, Any] = {"format": FORMAT, **vars(self), "power": self.power}
        document["findings"] = [asdict(f) | {"replay": f.replay} for f in worst_first]
        document["coverage"] = self.coverage_by_group
        del document["draws"], document["biases"]
        write_atomically(path, (json.dumps(document, indent=2) + "\n").encode())


def _natural(family: str) -> tuple[int, str]:
    name = family.partition(": ")[2]
    return (len(name) if name[:1].isdigit() else 99), name


def _tally(reasons: Counter[str], reason: str) -> None:
    reasons[reason if reason in reasons or len(reasons) < _REASONS else "other reasons"] += 1
