"""What the cases reached and what became of the mutants, as text and as JSON."""

import linecache
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

from kernelfuzz._core.imports import shown
from kernelfuzz._report.text import printable
from kernelfuzz._tools.mutation.hunt import Fate, Status
from kernelfuzz._tools.mutation.kernels import Kernel, Site


def reach_document(kernels: Sequence[Kernel], reached: Collection[Site]) -> list[dict[str, Any]]:
    files = []
    for path in dict.fromkeys(kernel.path for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.path == path]
        sites = [site for kernel in own for site in kernel.sites()]
        lines = [site for site in sites if site.way is None]
        branches = sorted(site for site in sites if site.way is not None)
        files.append(
            {
                "file": shown(path),
                "functions": [kernel.tree.name for kernel in own],
                "lines": len({site.line for site in lines}),
                "missed_lines": sorted({site.line for site in lines if site not in reached}),
                "branches": len(branches),
                "missed_branches": [
                    {"line": site.line, "never": site.way}
                    for site in branches
                    if site not in reached
                ],
            }
        )
    return files


def reach_text(files: Sequence[dict[str, Any]]) -> Iterator[str]:
    for file in files:
        name, lines, branches = file["file"], file["lines"], file["branches"]
        yield (
            f"  {printable(name)}: {lines - len(file['missed_lines'])} of {lines} lines, "
            f"{branches - len(file['missed_branches'])} of {branches} branches"
        )
        missed = {b["line"]: f"never {str(b['never']).lower()}" for b in file["missed_branches"]}
        missed |= dict.fromkeys(file["missed_lines"], "never run")
        for line, what in sorted(missed.items()):
            yield f"    {line:>4}  {what:<11}  {printable(linecache.getline(name, line).strip())}"


def fate_document(fate: Fate) -> dict[str, Any]:
    mutant, fault = fate.mutant, fate.fault
    return {
        "id": mutant.id,
        "status": fate.status,
        "file": shown(mutant.kernel.path),
        "line": mutant.line,
        "function": mutant.kernel.tree.name,
        "kind": mutant.kind,
        "before": mutant.before,
        "after": mutant.after,
        "tried": fate.tried,
        "reaching": fate.reaching,
        "fault": fault and {"kind": fault.kind, "message": fault.message, "case": fate.case},
    }


def fate_text(fate: Fate) -> str:
    mutant = fate.mutant
    if fate.fault:
        how = f"{fate.fault.kind}: {fate.fault.cause}"
    else:
        how = f"passed {fate.tried} of the {fate.reaching} cases that reach it"
    place = f"{shown(mutant.kernel.path)}:{mutant.line}"
    lines = (
        f"{fate.status:<9}  {place}  {mutant.kind}, {mutant.id}" + f" ({how})" * bool(fate.tried),
        f"    - {mutant.before}",
        f"    + {mutant.after}",
    )
    return "\n".join(map(printable, lines))


def counts(fates: Sequence[Fate]) -> dict[str, int]:
    found = Counter(fate.status for fate in fates)
    return {status: found[status] for status in get_args(Status)}


def score(fates: Sequence[Fate]) -> float | None:
    valid = [fate.status == "killed" for fate in fates if fate.status != "invalid"]
    return sum(valid) / len(valid) if valid else None


def summary(fates: Sequence[Fate]) -> str:
    count, share = counts(fates), score(fates)
    return (
        f"{count['killed']} of {len(fates) - count['invalid']} mutants killed"
        f"{'' if share is None else f' ({share:.1%})'}: {count['survived']} survived, "
        f"{count['unreached']} unreached; {count['invalid']} more did not compile or run"
    )
