"""Takes some of a run's cases through compute-sanitizer, which is too slow for all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kernelfuzz._core.case import Sanitizer
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute.sanitizer import is_affordable
from kernelfuzz._engine.search.stream import CaseSpec
from kernelfuzz._engine.search.triage import Triage

_MOST = 24


@dataclass
class Sanitizing:
    triage: Triage
    _ranked: list[tuple[int, CaseSpec]] = field(default_factory=list)
    _last_group: str = ""

    def offer(self, spec: CaseSpec, outcome: Outcome, reached_more: bool) -> None:
        """New lines come first, then new specialisations, new shapes and new values."""
        group, hangs = spec.group, outcome.fault and outcome.fault.kind == "hang"
        if outcome.skipped or hangs or not is_affordable(spec):
            return
        news = [reached_more, outcome.compiled > 0, group != self._last_group, True]
        self._last_group = group
        # Under the sanitizer, tuning would take minutes, and a refused layout would check nothing.
        layouts = {} if outcome.refusal else spec.layouts
        pinned = replace(spec, configs=outcome.configs, layouts=layouts)
        self._ranked.append((news.index(True), pinned))
        self._ranked = sorted(self._ranked, key=lambda one: one[0])[:_MOST]

    def under(self, tool: Sanitizer) -> Iterator[Outcome]:
        """Runs one case at each step."""
        worker = self.triage.worker
        for spec in [replace(spec, sanitizer=tool) for _, spec in self._ranked]:
            history, outcome = tuple(worker.history), worker.run(spec)
            self.triage.report.count(outcome, [f"sanitizer: {tool}"])
            if outcome.fault:
                self.triage.add(spec, outcome, history)
                # The next tool would report the same stray read as an uninitialised one.
                self._ranked = [one for one in self._ranked if one[1].key != spec.key]
            yield outcome
