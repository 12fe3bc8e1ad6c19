"""The order of a run's groups: those of the seed, and between them those that the target suggests.

A seed repeats a run for the same target and device. A clock has a say only in what counts as
compiling: a long build outside Triton, and the variant that Triton's tuner picks.
"""

import contextlib
import itertools
import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.contract import common
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import WHOLE, Shard
from kernelfuzz._engine.search.forcing import forced_group, long_groups, with_huge_strides
from kernelfuzz._engine.search.limits import Limits
from kernelfuzz._engine.search.lookahead import Lookahead, spare_cores
from kernelfuzz._engine.search.mutate import corpus_mutants
from kernelfuzz._engine.search.pacing import Pacer
from kernelfuzz._engine.search.stream import CaseSpec
from kernelfuzz._engine.search.thresholds import Thresholds

_EVERY = 8  # drawn groups, after which comes one with a long axis, and one of mutated corpus cases
# Guided cases may cost a share of what the others have, and a few allowances at the start. Most
# thresholds are crossed early, after which a fault is likelier to need rare values.
_EARLY_SHARE, _LATE_SHARE, _HEAD_START = 1 / 2, 1 / 8, 4
_EARLY_GROUPS, _EARLY_AIMS = 64, 16  # it is early until there have been both
_LEAST_COST = 1 / 4  # of an allowance, for a case however small
# In allowances, with the spare cases that follow. Helpers have less notice of a guided case.
_COMPILING_COST, _GUIDED_COMPILING_COST = 4, 20
_GUIDED_DELAY = 4  # groups that a guided one waits, while the target keeps compiling
# In this share of the groups Triton's tuner chooses, since its trial runs have faults of their own,
# such as a sum that is not reset.
_TUNED = 1 / 8
_TRIES = 12  # at an aim that gives a shape

Group = list[CaseSpec]


class Plan:
    """Several targets get only the seed's cases, which depend on none of them."""

    def __init__(
        self,
        workers: Sequence[Worker],
        seed: int,
        shard: Shard = WHOLE,
        seed_cases: Sequence[Path] = (),
        guided: bool = True,
    ) -> None:
        self._worker, self._seed, self._shard, self._cases = workers[0], seed, shard, seed_cases
        self._limits = Limits(self._worker.op, common([worker.contract for worker in workers]))
        self._pacer = Pacer(self._worker.op, self._worker.device)
        self._thresholds = Thresholds(self._limits) if guided and len(workers) == 1 else None
        self._credit, self._is_guided, self._is_new_group = float(_HEAD_START), False, True
        self._share = _EARLY_SHARE
        helpers = 0 if self._worker.device == "cpu" else max(spare_cores(), 0)
        self.lookahead = Lookahead(self._worker, helpers)

    def groups(self) -> Generator[Group, None, None]:
        """`note` each case that is `taken` from a group, before asking for the next."""
        op, contract = self._limits.op, self._limits.contract
        terms = (self._seed, self._pacer.pace, self._shard)
        groups = _between(stream.specs(op, contract, *terms), long_groups(self._limits, *terms))
        groups = with_huge_strides(self._limits, self._with_configs(groups, "drawn"))
        groups = self.lookahead.of(groups)
        mutants = self._with_configs(corpus_mutants(self._cases, op, contract, *terms), "mutated")
        guided = self._with_configs(map(self._guided, stream.turns(self._shard)), "guided")
        aims, aimed, due, compiles_until = 0, Group(), 0, 0
        with contextlib.closing(groups):
            for number, group in enumerate(_between(groups, mutants)):
                self._is_guided = False
                is_early = number < _EARLY_GROUPS or aims < _EARLY_AIMS
                self._share = _EARLY_SHARE if is_early else _LATE_SHARE
                yield group
                if self._pacer.compiled and self._worker.device != "cpu":
                    compiles_until = number + _GUIDED_DELAY
                if not aimed and group and self._credit > 0 and (aimed := next(guided)):
                    aims, due = aims + 1, number + _GUIDED_DELAY * (number < compiles_until)
                    wait_for_a_helper = self.lookahead.prepare(aimed[0])
                if aimed and number == due:
                    wait_for_a_helper()
                    self._is_guided = True
                    yield aimed
                    aimed = []

    def taken(self, group: Group) -> Iterator[CaseSpec]:
        self._is_new_group = True
        return self._pacer.taken(group)

    def upcoming(self) -> CaseSpec | None:
        """The likeliest case to be taken next, among those that have to be made."""
        left = self._pacer.left
        has_one = left and not isinstance(left[0].source, Case)
        return left[0] if has_one else self.lookahead.upcoming()

    def note(self, spec: CaseSpec, outcomes: Sequence[Outcome]) -> None:
        first, pace = outcomes[0], self._pacer.pace()
        self._pacer.note(*outcomes)
        cost = stream.cost(self._worker.op, spec.shape, spec.size, pace) / pace.allowance
        cost += 0 if spec.spare else _LEAST_COST
        if self._is_guided:
            self._credit -= cost + _GUIDED_COMPILING_COST * bool(first.compiled)
        else:
            self._credit += (cost + _COMPILING_COST * bool(first.compiled)) * self._share
        if self._thresholds and first.trace and self._is_new_group and not first.skipped:
            self._thresholds.note(spec, first.trace)
            self._is_new_group = False

    def excused(self, spec: CaseSpec, outcome: Outcome) -> Outcome:
        """Beyond the usual sizes, a target may have a limit, and say so by raising."""
        fault, limits = outcome.fault, self._limits
        if fault is None or fault.kind != "error":
            return outcome
        for axis, size in spec.forced.items():
            # An axis of unknown meaning may be one that kernels hold in a single block.
            doubtful = limits.is_a_guess(axis) and axis != limits.op.rows
            if size > limits.of[axis].usual and (fault.deliberate or doubtful):
                return Outcome(skipped=f"the target refuses a long {axis}: it {fault.cause}")
        return outcome

    def _guided(self, turn: int) -> Group:
        rng, pace = random.Random(name := f"{self._seed}/guided{turn}"), self._pacer.pace()
        for _ in range(_TRIES):
            if not (aim := self._thresholds and self._thresholds.aim(rng)):
                break
            if group := forced_group(self._limits, aim.forced, aim.kept, name, pace, pace):
                # The threshold may be a tile of the configuration that its parent had.
                keeps = aim.parent if rng.random() < 1 / 2 else None
                return [replace(spec, configs=keeps.configs) for spec in group] if keeps else group
        return []

    def _with_configs(self, groups: Iterable[Group], kind: str) -> Generator[Group, None, None]:
        """Autotuned kernels take their configurations in turn, one for each group."""
        rng = random.Random(f"{self._seed}/{self._shard}/{kind}")
        turns = itertools.count(rng.getrandbits(16))
        for group in groups:
            if group and group[0].configs == {} and rng.random() >= _TUNED:
                turn = next(turns)
                group = [replace(spec, configs=turn) for spec in group]
            yield group


def _between(groups: Iterable[Group], others: Iterator[Group]) -> Generator[Group, None, None]:
    for number, group in enumerate(groups, 1):
        yield group
        if number % _EVERY == 0:
            yield next(others)
