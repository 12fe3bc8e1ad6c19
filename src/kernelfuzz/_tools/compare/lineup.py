"""`kernelfuzz compare`: lines up the cases that runs on several devices have in common."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.outcome import Result
from kernelfuzz._core.report import Report
from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._report import text
from kernelfuzz._report.documents import read_reports
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._tools.compare.difference import by_checksums

IDENTICAL, OTHER_INPUT = "bit-identical", "not the same input"
_EXAMPLES = 3


@dataclass
class _Side:
    """The runs of one file on one kind of device."""

    name: str
    reports: list[Report] = field(default_factory=list)


@dataclass
class _Line:
    """The shared cases of one target, by what came of them."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def _sides(paths: Sequence[Path]) -> list[_Side]:
    sides: dict[tuple[int, str], _Side] = {}
    for number, path in enumerate(paths):
        reports = read_reports(path)
        if not any(report.results for report in reports):
            raise SetupError(f"{path} records no case one by one: write it again with --json")
        for report in (report for report in reports if report.results):
            card = report.environment.get("device", report.device)
            sides.setdefault((number, card), _Side(f"{path} ({card})")).reports.append(report)
    if len(sides) < 2:
        raise SetupError("give at least two reports, or one with runs on two kinds of device")
    return list(sides.values())


def _outcome(op: str, results: dict[str, Result]) -> str:
    """`results` are one case's, by side. A crash leaves no checksum of the input."""
    if len({result.input for result in results.values()} - {""}) > 1:
        return OTHER_INPUT
    wrong = {name: result.fault for name, result in results.items() if result.fault}
    if wrong:
        where = "on all" if len(wrong) == len(results) else f"only on {', '.join(wrong)}"
        return f"wrong {where}: {'; '.join(dict.fromkeys(wrong.values()))}"
    if len({result.output for result in results.values()}) == 1:
        return IDENTICAL
    leeway = find_operation(op).verdict.leeway if op in NAMES else "rounding"
    return f"different but right: {by_checksums(leeway, list(results.values()))}"


def _line_up(sides: list[_Side]) -> dict[str, _Line]:
    # A lone target may go by another path on each machine.
    lone = all(len({report.target for report in side.reports}) == 1 for side in sides)
    every = " | ".join(dict.fromkeys(side.reports[0].target for side in sides))
    cases: defaultdict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for side in sides:
        for report in side.reports:
            for key, result in report.results.items():
                case = cases[every if lone else report.target, key]
                if side.name not in case or result.fault:
                    case[side.name] = result
    lines: defaultdict[str, _Line] = defaultdict(_Line)
    for (target, key), results in cases.items():
        if len(results) > 1:
            op, _, name = key.partition("/")
            line, outcome = lines[f"{op}: {target}"], _outcome(op, results)
            line.counts[outcome] += 1
            if outcome.startswith(("wrong", OTHER_INPUT)) and line.counts[outcome] <= _EXAMPLES:
                line.examples[outcome].append(name)
    shared = {name for results in cases.values() if len(results) > 1 for name in results}
    for side in sides:
        if side.name not in shared:
            raise SetupError(
                f"{side.name} has no case in common with the others: "
                "run the same target with the same --seed, or replay the same corpus"
            )
    return dict(lines)


def compare(*, paths: tuple[Path, ...], outputs: Outputs) -> int:
    if len({path.resolve() for path in paths}) < len(paths):
        raise SetupError("a report is given twice")
    sides = _sides(paths)
    lines, total = _line_up(sides), Counter[str]()
    print(text.table({s.name: text.versions(s.reports[0].environment) for s in sides}))
    for title, line in lines.items():
        print(f"\n{text.printable(title)}, {text.counted(line.counts.total(), 'shared case')}")
        for outcome, count in line.counts.most_common():
            named = ", ".join(line.examples[outcome])
            examples = f" (as in {named})" if named else ""
            print(f"  {count:>7,}  {text.printable(outcome + examples)}")
            total[outcome.partition(":")[0]] += count
    reports = [report for side in sides for report in side.reports]
    for side in sides:
        for finding in (f for report in side.reports for f in report.new_findings):
            print(f"\n{text.printable(side.name)}  {text.finding_text(finding)}")
    sentence = ", ".join(f"{count:,} {outcome}" for outcome, count in total.most_common())
    print(f"\n{text.printable(sentence)}")
    outputs.write(reports, sentence, comparison={t: dict(n.counts) for t, n in lines.items()})
    if total[OTHER_INPUT]:
        raise SetupError(
            f"{text.counted(total[OTHER_INPUT], 'case')} had other inputs under the same seed: "
            "the runs need the same contract, and the same kernelfuzz and NumPy"
        )
    wrong = any(outcome.startswith("wrong") for outcome in total if total[outcome])
    return int(wrong or any(report.new_findings for report in reports))
