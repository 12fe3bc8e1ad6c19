"""What came of one run of the gate."""

import json
import re
from dataclasses import dataclass, field

from kernelfuzz._core.report import Finding, Report, exit_status
from kernelfuzz._report.text import counted


@dataclass
class Verdict:
    since: str = ""  # the base, in words
    untouched: list[str] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    error: str = ""  # that belongs to no one target

    @property
    def status(self) -> int:
        return 2 if self.error else exit_status(self.reports)

    @property
    def headline(self) -> str:
        new = sum(len(report.new_findings) for report in self.reports)
        found = counted(new, "new finding")
        if self.status == 2:
            errors = [self.error, *(error for report in self.reports for error in report.errors)]
            reason = next(filter(None, errors), "it was interrupted")
            return f"gate could not finish{f', after {found}' * bool(new)}: {reason}"
        if self.status:
            return f"gate failed: {found}" if new else "gate interrupted"
        if not self.reports:
            return f"gate passed: nothing to check, as no target is touched since {self.since}"
        targets = counted(len({report.name for report in self.reports}), "target")
        cases = counted(sum(report.cases for report in self.reports), "case")
        return f"gate passed: no new findings in {targets} and {cases}"


def mended_in_words(report: Report) -> list[str]:
    card = report.environment["device"]
    return [
        f"the known case {case} no longer fails on {card}: remove it, unless it fails elsewhere"
        for case in report.mended
    ]


def entry_for(name: str, finding: Finding) -> str:
    """The lines of pyproject.toml that would make a finding known."""
    name = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name)
    return (
        f"[[tool.kernelfuzz.targets.{name}.known]]\ncase = {json.dumps(finding.case)}\n"
        f'cause = {json.dumps(finding.cause)}\nreason = ""'
    )
