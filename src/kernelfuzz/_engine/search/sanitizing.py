"""Chooses the cases of a run that go under compute-sanitizer, which is too slow for all of them."""

from dataclasses import dataclass, field, replace

from kernelfuzz._core.case import Sanitizer
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute.sanitizer import is_affordable
from kernelfuzz._engine.search.stream import CaseSpec

_MOST = 24


@dataclass
class Chosen:
    """One case of each group: first those that reached new lines, then new specialisations."""

    _ranked: list[tuple[int, CaseSpec]] = field(default_factory=list)
    _last_group: str = ""

    def offer(self, spec: CaseSpec, outcome: Outcome, reached_more: bool) -> None:
        group, hangs = spec.key.rpartition("/")[0], outcome.fault and outcome.fault.kind == "hang"
        if outcome.skipped or hangs or group == self._last_group or not is_affordable(spec):
            return
        self._last_group = group
        # Under the sanitizer, tuning would take minutes, and a refused layout would check nothing.
        layouts = {} if outcome.refusal else spec.layouts
        pinned = replace(spec, configs=outcome.configs, layouts=layouts)
        self._ranked.append((0 if reached_more else 1 if outcome.compiled else 2, pinned))
        self._ranked = sorted(self._ranked, key=lambda one: one[0])[:_MOST]

    def under(self, tool: Sanitizer) -> list[CaseSpec]:
        return [replace(spec, sanitizer=tool) for _, spec in self._ranked]
