"""One self-contained page. It has no script and loads nothing, and Jinja escapes every value."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jinja2

from kernelfuzz._core.report import Report
from kernelfuzz._report import text
from kernelfuzz._report.documents import worst_first
from kernelfuzz._report.matrix import Cell, card, matrix


def _together(cell: Cell) -> Report:
    """As much of a cell's runs as adds up."""
    totals = {
        name: sum((getattr(report, name) for report in cell.reports), Counter[str]())
        for name in ("coverage", "refusals", "skipped", "notes")
    }
    powers = [report.power for report in cell.reports if report.power]
    return replace(cell.reports[0], **totals, power=powers[0] if len(powers) == 1 else None)  # type: ignore[arg-type]


def page(
    reports: Sequence[Report], headline: str, comparison: Mapping[str, Mapping[str, int]]
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelfuzz._report", "templates"),
        autoescape=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": text.counted, "together": _together, "remarks": text.remarks}
    templates.filters |= {"rows": text.finding_rows, "versions": text.versions}
    devices, rows = matrix(reports)
    cards = {id(finding): card(report) for report in reports for finding in report.findings}
    findings = worst_first([finding for report in reports for finding in report.findings])
    return templates.get_template("page.html").render(
        headline=headline,
        whole=Cell(list(reports)),
        devices={name: [r.environment for r in reports if card(r) == name] for name in devices},
        rows=rows,
        comparison=comparison,
        findings=[(finding, cards[id(finding)]) for finding in findings],
        numbers={id(finding): number for number, finding in enumerate(findings, 1)},
        id=id,
    )
