"""What came of one run of the gate."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelfuzz._core.report import Finding, Report, exit_status
from kernelfuzz._report.text import counted

REFUSAL_HINT = (
    "A target refuses a layout when it raises an error for it, but takes the same values packed. "
    "To fail the gate on that, list the layout under `required_layouts` in the target's contract."
)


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
        passed = f"gate passed: no new findings in {targets} and {cases}"
        return f"{passed}, but {gaps}" if (gaps := gaps_in_words(self.reports)) else passed


def gaps_in_words(reports: Sequence[Report]) -> str:
    """How much was not judged as it was drawn, or "" if all was."""
    refused = sum(report.refusals.total() for report in reports)
    skipped = sum(report.skipped.total() for report in reports)
    gaps = [f"{counted(refused, 'layout')} refused"] if refused else []
    gaps += [f"{counted(skipped, 'case')} skipped"] if skipped else []
    return " and ".join(gaps)


def reasons_for_gaps(report: Report) -> list[tuple[str, str]]:
    """What was refused or skipped how often, each with its reason."""
    return [
        (f"{counted(count, noun)} {verb}", reason)
        for noun, verb, reasons in (
            ("layout", "refused", report.refusals),
            ("case", "skipped", report.skipped),
        )
        for reason, count in reasons.most_common()
    ]


def fixed_in_words(report: Report) -> list[str]:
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
