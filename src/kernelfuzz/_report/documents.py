"""Reports as JSON. A file holds one run, or several under "runs"."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelfuzz._core.errors import KINDS, SetupError, one_line
from kernelfuzz._core.report import Finding, Report
from kernelfuzz._core.typed import build
from kernelfuzz._core.writing import write_atomically

FORMAT = 1
MAX_BYTES = 2**30


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (bool(finding.known), KINDS.index(finding.kind)))


def _findings(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [asdict(finding) | {"replay": finding.replay} for finding in worst_first(findings)]


def document(report: Report) -> dict[str, Any]:
    plain = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in vars(report).items()
        if not name.startswith("_")
    }
    return {
        "format": FORMAT,
        **plain,
        "findings": _findings(report.findings),
        "coverage": report.coverage_by_group,
        "sharpness": report.sharpness and asdict(report.sharpness),
        "results": {
            key: {name: value for name, value in vars(result).items() if value or name == "input"}
            for key, result in report.results.items()
        },
    }


def joint_document(reports: Sequence[Report], **more: Any) -> dict[str, Any]:
    """Its own findings are the new ones of all runs."""
    return {
        "format": FORMAT,
        **more,
        "cases": sum(report.cases for report in reports),
        "findings": _findings([finding for report in reports for finding in report.new_findings]),
        "runs": [document(report) for report in reports],
    }


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def report_of(run: Any) -> Report:
    if not isinstance(run, dict):
        raise SetupError("a run should be a JSON object, in braces")
    groups = build(dict[str, dict[str, int]], run.get("coverage", {}), "coverage")
    coverage = {f"{group}: {n}": count for group in groups for n, count in groups[group].items()}
    report = build(Report, run | {"coverage": coverage}, "the run", ignore_unknown=True)
    report.power = run.get("power")  # as it was given, so that its counts stay whole numbers
    return report


def read_reports(path: Path) -> list[Report]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"it is over the limit of {MAX_BYTES // 2**30} GiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not {"format", "cases"} <= content.keys():
            raise SetupError("it is not a report, such as --json writes")
        if build(int, content["format"], "format") > FORMAT:
            raise SetupError(f"it has format {content['format']}: upgrade kernelfuzz")
        runs = content.get("runs", [content])
        return [report_of(run) for run in (runs if isinstance(runs, list) else [runs])]
    except OSError as error:
        raise SetupError(f"{path}: cannot read it: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not JSON: {one_line(error)}") from error
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
