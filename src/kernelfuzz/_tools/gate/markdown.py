"""The gate's verdict as Markdown, for a pull request."""

import re

from kernelfuzz._report import text
from kernelfuzz._report.documents import worst_first
from kernelfuzz._report.matrix import Cell, card, matrix
from kernelfuzz._tools.gate.verdict import (
    REFUSAL_HINT,
    Verdict,
    fixed_in_words,
    gaps_in_words,
    reasons_for_gaps,
)

_MOST_FINDINGS = 20  # a comment on GitHub holds 65,536 characters
_SIGNS = {"clean": "✅", "known": "⚠️", "failed": "❌", "error": "⛔"}


def _ticks(content: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: object) -> str:
    """Nothing in a code span is markup, a link or a mention, and a table's cell survives it."""
    inner = text.printable(content).replace("|", "¦")
    ticks = _ticks(inner, 1)
    return f"{ticks} {inner} {ticks}" if "`" in inner else f"`{inner}`"


def _block(content: str) -> str:
    return f"{_ticks(content, 3)}text\n{content}\n{_ticks(content, 3)}"


def _cell(cell: Cell) -> str:
    sign, words, gaps = _SIGNS[cell.state], cell.verdict, gaps_in_words(cell.reports)
    if gaps and cell.state in ("clean", "known"):
        # Most contracts leave out a few of the cases that ship, so skips alone are no warning.
        warn = cell.state == "known" or any(report.refusals for report in cell.reports)
        sign, words = "⚠️" if warn else "☑️", words.replace("clean", "no new findings")
    return f"{sign} {'; '.join(filter(None, [words, text.counted(cell.cases, 'case'), gaps]))}"


def markdown(verdict: Verdict) -> str:
    title, _, detail = verdict.headline.partition(": ")
    parts = [f"## kernelfuzz {title}"]
    if detail:  # it may quote a ref or an error
        parts.append(_code(detail) if verdict.status == 2 or not verdict.reports else detail)
    devices, rows = matrix(verdict.reports)
    table = [["Operation", "Target", *map(_code, devices)], ["---"] * (2 + len(devices))]
    for names, cells in rows.items():
        states = {device: _cell(cell) for device, cell in cells.items()}
        table.append([*map(_code, names), *(states.get(device, "not run") for device in devices)])
    if rows:
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in table))
    if verdict.untouched:
        parts.append(f"Not touched: {', '.join(map(_code, verdict.untouched))}")
    shown = 0
    for report in verdict.reports:
        where = f"{_code(report.name)} on {_code(card(report))}"
        for finding in worst_first(report.findings):
            shown += not finding.known
            if finding.known:
                parts.append(f"Known in {where}: {_code(finding.cause)}, {_code(finding.known)}")
            elif shown <= _MOST_FINDINGS:
                phase = "replay" if finding.replayed else "fuzzing"
                parts += [f"### New in {where}, from {phase}", _block(text.finding_text(finding))]
        parts += [f"In {where}, {_code(line)}" for line in fixed_in_words(report) + report.errors]
        if gaps := [f"- {what}: {_code(reason)}" for what, reason in reasons_for_gaps(report)]:
            parts += [f"Not checked in {where}:", "\n".join(gaps)]
    if any(report.refusals for report in verdict.reports):
        parts.append(REFUSAL_HINT)
    if shown > _MOST_FINDINGS:
        parts.append(f"{shown - _MOST_FINDINGS} more are in the log.")
    return "\n\n".join(parts) + "\n"
