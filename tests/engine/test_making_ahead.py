"""The next case is made ahead of its turn, and is the same input for that."""

import itertools
import threading
from dataclasses import dataclass, field, replace

import pytest
import torch

from kernelfuzz._core.errors import Skip
from kernelfuzz._core.layout import Layout
from kernelfuzz._engine.execute.checksums import checksum
from kernelfuzz._engine.execute.making import Maker, made, made_by_the_parent
from kernelfuzz._engine.execute.messages import Job
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._ops.catalogue import NAMES, find_operation

from helpers import CPU, DEVICE, campaign, needs_gpu, small_specs, specs, worker

MASKING, OTHER_DEVICE = find_operation("top_k_top_p"), torch.device("meta")
LARGE, SMALL = 2**24, 8


@dataclass
class Watched:
    size: int
    layouts: dict = field(default_factory=dict)
    error: Exception | None = None
    times: int = 0
    begun: threading.Event = field(default_factory=threading.Event)
    on_the_device: threading.Event = field(default_factory=threading.Event)

    def expand(self, device):
        self.times += 1
        values = torch.zeros(1)
        self.begun.set()
        if self.error:
            raise self.error
        values = values.to(device)
        self.on_the_device.set()
        return {"x": values}


def job(source, following=None, was_announced=False):
    return Job(source, 1e-6, 1, 1, (), following, was_announced)


def test_a_large_case_is_begun_early_but_meets_the_device_only_in_its_turn():
    maker, large = Maker(MASKING, OTHER_DEVICE), Watched(LARGE)
    maker.arguments(job(Watched(LARGE), large))
    began = large.begun.wait(60)
    maker.arguments(job(Watched(SMALL)))  # such as a step of shrinking
    too_early = large.on_the_device.wait(0.2)
    args, _ = maker.arguments(job(large, was_announced=True))
    assert (began, too_early, large.times, args["x"].device) == (True, False, 1, OTHER_DEVICE)


def test_a_case_that_does_not_come_never_meets_the_device():
    maker, dropped, other = Maker(MASKING, OTHER_DEVICE), Watched(LARGE), Watched(LARGE)
    maker.arguments(job(Watched(LARGE), dropped))
    maker.arguments(job(Watched(LARGE), other))
    maker.arguments(job(other, was_announced=True))
    assert (dropped.on_the_device.is_set(), other.times) == (False, 1)


@pytest.mark.parametrize(
    ("op", "present"),
    [
        (replace(MASKING, bundled=False), Watched(LARGE)),
        (MASKING, Watched(LARGE, {"logits": Layout(rows_before=9)})),
        (MASKING, Watched(LARGE // 2)),
    ],
    ids=["a user's inputs", "beside a huge batch", "beside a quick case"],
)
def test_what_no_thread_makes(op, present):
    maker, large = Maker(op, OTHER_DEVICE), Watched(LARGE)
    maker.arguments(job(present, large))
    too_early = large.begun.wait(0.2)
    maker.arguments(job(large, was_announced=True))
    assert (too_early, large.times) == (False, 1)


def test_a_failure_to_make_a_case_is_raised_in_its_turn():
    maker, source = Maker(MASKING, OTHER_DEVICE), Watched(LARGE, error=Skip("no input"))
    maker.arguments(job(Watched(LARGE), source))
    began = source.begun.wait(60)
    with pytest.raises(Skip):
        maker.arguments(job(source, was_announced=True))
    assert (began, source.times) == (True, 2)


def test_the_parent_leaves_a_users_inputs_and_any_error_to_the_worker():
    assert made_by_the_parent(MASKING, Watched(SMALL, error=Skip("no input"))) is None
    assert made_by_the_parent(replace(MASKING, bundled=False), own := Watched(SMALL)) is None
    assert own.times == 0


@pytest.mark.parametrize(("op", "device"), [("top_k_top_p", CPU), ("sample", OTHER_DEVICE)])
def test_what_the_parent_has_made_is_judged_where_the_workers_own_would_be(op, device):
    op, small = find_operation(op), Watched(SMALL)
    told = replace(job(small), made=made_by_the_parent(op, small))
    args, _ = Maker(op, OTHER_DEVICE).arguments(told)
    assert (small.times, args["x"].device) == (1, device)
    assert made(op, small, OTHER_DEVICE)[0]["x"].device == device


@pytest.mark.slow
def test_the_parent_makes_the_next_small_case_once(monkeypatch):
    first, second = small_specs("top_k_top_p", count=2)
    sent, ask = [], Worker._ask
    with worker("top_k_top_p", "masks:reference") as running:
        monkeypatch.setattr(Worker, "_ask", lambda *args: sent.append(args[1]) or ask(*args))
        running.run(first, following=second)
        kept = running._small[1]
        running.run(first, following=second)  # such as a step of shrinking
        running.run(second)
    assert kept
    assert [one.made is kept for one in sent] == [False, False, True]


@needs_gpu
@pytest.mark.parametrize("name", [name for name in NAMES if find_operation(name).tensors])
def test_a_thread_makes_the_same_arguments_on_a_gpu(name, monkeypatch):
    monkeypatch.setattr("kernelfuzz._engine.execute.making._LONG_ON_A_GPU", 0)
    op, device = find_operation(name), torch.device(DEVICE)
    cases = list(itertools.islice((spec for spec in specs(name) if 2**14 < spec.size < 2**19), 4))
    maker = Maker(op, device)
    for spec, following in itertools.zip_longest(cases, cases[1:]):
        args, families = maker.arguments(job(spec, following, spec is not cases[0]))
        plain, its_families = made(op, spec, device)
        assert (checksum(args), families) == (checksum(plain), its_families)


@pytest.mark.slow
def test_outcomes_are_the_same_whatever_was_announced():
    firsts = (spec for spec in specs("top_k_top_p") if spec.key.endswith("/0"))
    cases = list(itertools.islice((spec for spec in firsts if spec.size < 2**18), 24))
    with worker("top_k_top_p", "masks:reference", DEVICE) as running:

        def outcomes(step):
            for number, spec in enumerate(cases):
                if number == 5:
                    running.stop()
                following = cases[step(number) % len(cases)] if step else None
                outcome = running.run(spec, effort=0, extras=["checksums"], following=following)
                yield outcome.result, outcome.families

        plain = list(outcomes(None))
        for step in (lambda n: n + 1, lambda n: n + 2, lambda n: n // 3 * 3 + 3, lambda n: n):
            assert list(outcomes(step)) == plain


@pytest.mark.slow
def test_on_a_gpu_the_plan_foretells_each_drawn_case(monkeypatch):
    monkeypatch.setattr("kernelfuzz._engine.search.plan.spare_cores", lambda: 0)
    with worker("top_k_top_p", "masks:reference") as running:
        running.device = "cuda:0"  # for the plan alone
        plan = Plan([running], 0)
        taken = (spec for group in plan.groups() for spec in plan.taken(group))
        pairs = [(spec, plan.upcoming()) for spec in itertools.islice(taken, 60)]
    assert len({spec.group for spec, _ in pairs}) > 60 / stream.GPU.cases - 1
    assert all(told is came for (_, told), (came, _) in itertools.pairwise(pairs))


@pytest.mark.slow
def test_a_parent_that_flushes_subnormals_makes_the_same_cases(tmp_path):
    def checksums():
        options = {"cases": 150, "extras": ["checksums"]}
        return campaign("top_k_top_p", "masks:reference", tmp_path, **options).results

    usual = checksums()
    torch.set_flush_denormal(True)
    try:
        flushing, is_restored = checksums(), torch.tensor(1e-40) * 1 == 0
    finally:
        torch.set_flush_denormal(False)
    assert (len(usual), flushing, is_restored) == (150, usual, True)
