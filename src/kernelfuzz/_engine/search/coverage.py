"""The lines and configurations of a target that no case of a run has reached."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._core.imports import shown
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.trace import Trace

_MOST_CONFIGS = 3  # of one kernel that are named


@dataclass
class Coverage:
    _all: Trace = field(default_factory=Trace)

    def add(self, outcome: Outcome) -> bool:
        """Whether the case reached a line or a configuration that no earlier one did."""
        before = len(self._all.reached) + len(self._all.tried)
        if (trace := outcome.trace) and not outcome.skipped:
            self._all.statements |= trace.statements
            self._all.reached |= trace.reached
            self._all.offered |= trace.offered
            self._all.tried |= trace.tried
        return len(self._all.reached) + len(self._all.tried) > before

    def unreached(self) -> list[str]:
        """One entry for each file, and one for each autotuned kernel."""
        by_file = itertools.groupby(sorted(self._all.statements), lambda line: line[0])
        by_kernel = itertools.groupby(sorted(self._all.offered), lambda config: config[0])
        entries = [self._lines(path, [line for _, line in lines]) for path, lines in by_file]
        entries += [self._configs(name, [text for _, text in some]) for name, some in by_kernel]
        return list(filter(None, entries))

    def _lines(self, path: str, lines: list[int]) -> str:
        runs = itertools.groupby(lines, lambda line: (path, line) in self._all.reached)
        missed = [list(run) for reached, run in runs if not reached]
        spans = (f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in missed)
        return f"{shown(Path(path))}:{', '.join(spans)}" if missed else ""

    def _configs(self, kernel: str, texts: list[str]) -> str:
        missed = [text for text in texts if (kernel, text) not in self._all.tried]
        named = "; ".join(missed[:_MOST_CONFIGS]) + "; …" * (len(missed) > _MOST_CONFIGS)
        return f"{len(missed)} of {len(texts)} configs of {kernel} ({named})" if missed else ""
