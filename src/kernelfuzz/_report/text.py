"""Findings and summaries as plain text, for the terminal and for pytest alike."""

import textwrap
from collections.abc import Mapping

from kernelfuzz._core.report import Finding, Report

_MOST_UNREACHED = 8


def printable(text: object) -> str:
    """Text from a target or a case file must not move the cursor or start a line of its own."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(
        f"  {printable(name):<{width}}  {printable(text)}" for name, text in rows.items()
    )


def finding_rows(finding: Finding) -> dict[str, object]:
    rows: dict[str, object] = dict(finding.inputs)
    rows |= {name + " " * (name in rows): shown for name, shown in finding.outputs.items()}
    if finding.output and not finding.outputs:
        rows["out"] = finding.output
    rows["problem"] = finding.message
    rows |= {f"config of {kernel}": config for kernel, config in finding.configs.items()}
    if finding.hint:
        rows["hint"] = finding.hint
    if finding.runs == 0:
        rows["rate"] = "not confirmed, and perhaps not fully shrunk, as the run ended first"
    elif finding.failures < finding.runs:
        rows["rate"] = f"{finding.failures} of {finding.runs} runs in a fresh process"
    if finding.known:
        rows["known"] = finding.known
    return rows | _original_rows(finding) | {"replay": _replay(finding)}


def _original_rows(finding: Finding) -> dict[str, object]:
    rows: dict[str, object] = {"found in": finding.source} if finding.source else {}
    if original := finding.original:
        rows["unshrunk"] = original.message
        if original.case:
            rows["unshrunk case"] = original.case
    return rows


def _replay(finding: Finding) -> str:
    return finding.replay or "not possible, as the case could not be saved"


def _title(finding: Finding) -> str:
    detail = f" ({finding.detail})" if finding.detail else ""
    return printable(f"{finding.kind}: {finding.cause}{detail}")


def finding_text(finding: Finding) -> str:
    return f"{_title(finding)}\n{table(finding_rows(finding))}"


def recap(finding: Finding) -> str:
    return f"{_title(finding)}\n  {printable(_replay(finding))}"


def versions(about: Mapping[str, str]) -> str:
    named = [f"{name} {about[name]}" for name in ("driver", "torch", "triton") if name in about]
    return ", ".join(filter(None, [*named, about.get("library")]))


def subject(target: str, about: Mapping[str, str]) -> str:
    return f"{printable(target)} on {about['device']} ({versions(about)})"


def heading(report: Report) -> str:
    shard = f", shard {report.shard}" if report.shard else ""
    return f"{report.op}: {subject(report.target, report.environment)}, seed {report.seed}{shard}"


def coverage_text(report: Report) -> str:
    groups = report.coverage_by_group
    width = max(map(len, groups), default=0)
    lines = ["cases by family, shape and layout"]
    for group, counts in groups.items():
        # No-break spaces keep each name with its count.
        items = ", ".join(f"{name} ({n})".replace(" ", "\xa0") for name, n in counts.items())
        lead = f"  {group:<{width}}  "
        lines += textwrap.wrap(
            items,
            100,
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_on_hyphens=False,
        )
    return "\n".join(lines).replace("\xa0", " ")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def remarks(report: Report) -> list[str]:
    lines = [
        f"{label} {count}×: {printable(reason)}"
        for label, reasons in (
            ("layout refused", report.refusals),
            ("skipped", report.skipped),
            ("note", report.notes),
        )
        for reason, count in reasons.most_common()
    ]
    unreached = report.unreached if ":" in report.target else []  # only of the user's own code
    lines += [f"not reached: {printable(part)}" for part in unreached[:_MOST_UNREACHED]]
    if more := unreached[_MOST_UNREACHED:]:
        lines.append(f"not reached: {len(more)} more, which --json lists")
    if tools := report.coverage_by_group.get("sanitizer"):
        counts = (f"{counted(count, 'case')} under {tool}" for tool, count in tools.items())
        lines.append(f"compute-sanitizer: {', '.join(counts)}")
    if power := report.power:
        seen = "too few in any one case to show a bias"
        if power["cases"]:
            seen = (
                f"{counted(int(power['cases']), 'case')} could have shown a bias: a probability "
                f"off by {power['smallest_bias']:.2g} in the sharpest, and by "
                f"{power['median_bias']:.2g} in the median one"
            )
        lines.append(f"{int(power['draws']):,} draws; {seen}")
    if (sharp := report.sharpness) and sharp.elements:
        lines.append(
            f"the largest error that passed was {sharp.share:.2g} of its bound; {sharp.too_wide:,} "
            f"of {sharp.elements:,} elements had a bound too wide to show anything"
        )
    return lines


def verdict(report: Report) -> str:
    new = len(report.new_findings)
    clean = "no findings" if report.cases or report.findings else "nothing was checked"
    found = f"{counted(new, 'finding')} ({report.failed:,} failed)" if new else clean
    if known := len(report.findings) - new:
        found += f" but for {known} known" if not new else f", and {known} known"
    compiling = (
        f", {report.compile_seconds:.0f} s of it compiling" if report.compile_seconds >= 1 else ""
    )
    stopped = "interrupted after " if report.interrupted else ""
    return f"{stopped}{counted(report.cases, 'case')} in {report.seconds:.1f} s{compiling}: {found}"


def summary(report: Report) -> str:
    return "\n".join([*remarks(report), verdict(report)])
