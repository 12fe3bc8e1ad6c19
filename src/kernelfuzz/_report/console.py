"""Printing a run's findings and its last lines."""

import sys

from kernelfuzz._core.report import Finding, Report, exit_status
from kernelfuzz._report import text
from kernelfuzz._report.outputs import Outputs


def print_finding(finding: Finding) -> None:
    print(f"\n{text.finding_text(finding)}", flush=True)


def print_errors(report: Report) -> None:
    for error in report.errors:
        print(f"kernelfuzz: {text.printable(error)}", file=sys.stderr, flush=True)


def finish(report: Report, outputs: Outputs, recap: bool = False) -> int:
    """With `recap`, the findings are named again, as other output has pushed them up."""
    again = [f"{text.recap(finding)}\n" for finding in report.findings if recap]
    print(*text.remarks(report), *again, text.verdict(report), sep="\n", flush=True)
    if not (report.cases or report.errors or report.interrupted):
        reason = next(iter(report.skipped), "there was no case")
        report.errors.append(f"nothing was checked: {reason}")
    print_errors(report)
    outputs.write(report)
    return exit_status([report])
