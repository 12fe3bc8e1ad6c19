"""Runs arranged by target and device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelfuzz._core.report import Report
from kernelfuzz._report.text import counted


@dataclass
class Cell:
    """One target on one kind of device."""

    reports: list[Report] = field(default_factory=list)

    @property
    def cases(self) -> int:
        return sum(report.cases for report in self.reports)

    @property
    def state(self) -> str:
        if any(report.new_findings for report in self.reports):
            return "failed"
        if not self.cases or any(report.errors or report.interrupted for report in self.reports):
            return "error"
        return "known" if any(report.findings for report in self.reports) else "clean"

    @property
    def verdict(self) -> str:
        new = sum(len(report.new_findings) for report in self.reports)
        known = sum(len(report.findings) for report in self.reports) - new
        words = {"failed": counted(new, "finding"), "error": "not checked in full"}
        refused = any(report.refusals for report in self.reports)
        passed = "no new findings" if refused else "clean"
        return words.get(self.state, passed) + (f", {known} known" if known else "")


def card(report: Report) -> str:
    return report.environment.get("device", report.device)


def matrix(reports: Sequence[Report]) -> tuple[list[str], dict[tuple[str, str], dict[str, Cell]]]:
    """The devices, and each operation and target's cells by device."""
    rows: dict[tuple[str, str], dict[str, Cell]] = {}
    for report in reports:
        row = rows.setdefault((report.op or "corpus", report.target), {})
        row.setdefault(card(report), Cell()).reports.append(report)
    return list(dict.fromkeys(map(card, reports))), rows
