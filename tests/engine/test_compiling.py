"""What a run does about a target that compiles: spare cases, and helpers that compile ahead."""

import itertools
import math
import time
from dataclasses import replace

import psutil
import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding
from kernelfuzz._engine.search import stream, triage
from kernelfuzz._engine.search.budget import Budget
from kernelfuzz._engine.search.campaign import Campaign, begin, fuzz
from kernelfuzz._engine.search.lookahead import Lookahead, Task
from kernelfuzz._engine.search.pacing import Pacer
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._engine.search.reductions import next_shapes
from kernelfuzz._ops.catalogue import find_operation

from helpers import DEVICE, campaign, mask_args, needs_gpu, specs, worker

MASKING = find_operation("top_k_top_p")
KIB = 2**10


def first_group(wanted, pace=stream.GPU):
    groups = stream.specs(MASKING, MASKING.contract(), 0, lambda: pace)
    return next(group for group in groups if group and wanted(group[0]))


def taken(group, code):
    """Late enough in a run for a group to be large."""
    pacer, cases = Pacer(MASKING, "cuda:0"), []
    for _ in range(1000):
        pacer.note(Outcome())
    for spec in pacer.taken(group):
        pacer.note(Outcome(compiled=0 if cases else code))
        cases.append(spec)
    return cases


@pytest.mark.parametrize(("code", "count"), [(0, 6), (1, 24), (96 * KIB, 24), (640 * KIB, 126)])
def test_a_group_gets_more_cases_the_more_it_has_compiled(code, count):
    assert len(taken(first_group(lambda spec: spec.size < 2**12), code)) == count


def test_a_spare_case_is_the_one_that_its_key_names():
    spared = taken(first_group(lambda spec: spec.size < 2**12), 1)
    usual = first_group(lambda spec: spec.key == spared[0].key, replace(stream.GPU, cases=24))
    assert [replace(spec, spare=False) for spec in spared] == usual


def test_a_costly_shape_gets_no_more_cases_than_the_device_affords():
    large = first_group(lambda spec: 2**22 < spec.size < 2**23)
    assert 6 < len(taken(large, 2**20)) <= 16
    huge = first_group(lambda spec: spec.layouts and spec.layouts["logits"].rows_before)
    assert taken(huge, 2**20) == huge


@pytest.mark.slow
def test_a_variant_is_new_once_whatever_ran_between():
    spec = next(specs("top_k_top_p"))
    stored = Case(mask_args([[1, 0]]))
    with worker("top_k_top_p", "unruly:launches_a_large_variant") as running:
        assert [running.run(one).compiled for one in (stored, spec, spec)] == [0, 2**20, 0]
        running.stop()
        assert running.run(spec).compiled == 0


@needs_gpu
def test_a_launch_tells_the_size_of_its_code():
    spec = next(spec for spec in specs("top_k_top_p") if spec.shape["k"] and spec.shape["B"])
    with worker("top_k_top_p", "bundled", DEVICE) as running:
        assert running.run(spec).compiled > KIB


@pytest.mark.slow
def test_a_budget_of_few_cases_is_not_spent_on_one_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(Pacer, "pace", lambda self: replace(stream.GPU, largest=2**10))

    def groups(cases):
        keys = []
        with worker("top_k_top_p", "unruly:launches_a_large_variant") as running:
            note = {"on_outcomes": lambda spec, outcomes: keys.append(spec.group)}
            fuzz(running, 0, Budget(cases=cases), tmp_path, **note)
        return keys

    short = groups(30)
    assert short.count(short[0]) == 24
    assert groups(600)[:30] == short


@pytest.mark.slow
@pytest.mark.parametrize(("code", "place"), [(0, 1), (1, 5)])
def test_a_guided_group_waits_for_the_helpers_if_the_target_compiles(code, place, monkeypatch):
    monkeypatch.setattr("kernelfuzz._engine.search.plan.spare_cores", lambda: 0)
    aimed = [replace(next(specs("top_k_top_p")), key="0/guided/0")]
    monkeypatch.setattr(Plan, "_guided", lambda self, turn: aimed)
    with worker("top_k_top_p", "masks:reference") as running:
        running.device = "cuda:0"  # for the plan alone
        plan, groups = Plan([running], 0), []
        for group in itertools.islice(plan.groups(), 7):
            groups.append(group and group[0].key)
            for spec in plan.taken(group):
                plan.note(spec, [Outcome(compiled=code)])
    assert groups.index("0/guided/0") == place


@pytest.mark.slow
def test_time_spent_compiling_goes_only_to_the_shrinking_of_a_new_symptom(tmp_path):
    spec = next(specs("top_k_top_p"))
    told, untold = (Fault("wrong", "told", "", traits=frozenset("a")), Fault("wrong", "untold", ""))
    with worker("top_k_top_p", "masks:reference") as running:
        triage = begin(running, 0, tmp_path)
        triage.adopt(Finding("wrong", "told", "", "", "", "", {}), Case(mask_args([[0]])), told)
        run = Campaign([triage], 0, Budget())
        run._started, run._shrinking, running.compile_seconds = run._started - 1000, 400, 500
        triage.add(spec, Outcome(replace(told, traits=frozenset())), ())
        assert (len(triage.waiting), run._shrinking_is_due()) == (1, False)
        triage.add(spec, Outcome(untold), ())
        assert run._shrinking_is_due()
        run._shrinking = 600
        for name, is_due in (("0/0/{}", False), ("0/{}/0", True)):  # a backlog takes many groups
            for number in range(30):
                triage.add(replace(spec, key=name.format(number)), Outcome(untold), ())
            assert run._shrinking_is_due() == is_due


def shrinks_beside_busy_helpers(corpus, monkeypatch):
    """How many of 60 cases had been judged at each."""
    monkeypatch.setattr(Lookahead, "is_at_work_on", lambda self, tasks: True)
    monkeypatch.setattr(Campaign, "_shrinking_is_due", lambda self: True)
    shrunk_at = []

    def note(report, activity):
        shrunk_at.extend([report.cases] * (activity == "shrinking"))

    report = campaign("top_k_top_p", "masks:drops_ties", corpus, cases=60, on_progress=note)
    assert all(finding.runs for finding in report.findings)
    return shrunk_at


@pytest.mark.slow
def test_after_a_first_finding_the_search_goes_on_while_helpers_compile(tmp_path, monkeypatch):
    monkeypatch.setattr(triage, "_HELPERS_SECONDS", math.inf)
    first, *later = shrinks_beside_busy_helpers(tmp_path, monkeypatch)
    assert first < 60
    assert set(later) == {60}


@pytest.mark.slow
def test_a_shrink_does_not_wait_for_helpers_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(triage, "_HELPERS_SECONDS", 0)
    assert shrinks_beside_busy_helpers(tmp_path, monkeypatch)[1] < 60


@pytest.mark.slow
def test_a_run_leaves_the_other_cores_to_the_compilers(tmp_path):
    threads = []
    torch.set_num_threads(2)
    try:
        note = {"on_progress": lambda report, activity: threads.append(torch.get_num_threads())}
        campaign("top_k_top_p", "masks:reference", tmp_path, cases=1, **note)
        assert (threads, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)


def test_the_next_shapes_of_a_shrink_are_one_row_at_each_width():
    case = Case(mask_args([[*range(5000)]] * 3, k=[2] * 3))
    steps = next_shapes(MASKING, MASKING.contract(), case, Fault("wrong", "", "", row=1))
    shapes = [tuple(step.args["logits"].shape) for step in steps]
    assert shapes == [(1, 5000), (1, 8), (1, 64), (1, 512), (1, 4096)]


@pytest.mark.slow
def test_helpers_try_what_is_coming_and_leave_no_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY_FOLDER", str(tmp_path))

    def wait_for(width):
        for _ in range(600):
            if (tmp_path / str(width)).exists():
                return
            time.sleep(0.1)
        pytest.fail(f"no helper has tried a width of {width}")

    def forked():
        return [one for server in psutil.Process().children() for one in server.children()]

    small = (spec for spec in specs("top_k_top_p") if spec.size < 2**12)
    groups = [[spec] for spec in itertools.islice(small, 12)]
    with worker("top_k_top_p", "unruly:notes_its_width") as running:
        lookahead = Lookahead(running, 1)
        ahead = lookahead.of(iter(groups))
        assert next(ahead) == groups[0]
        assert len(forked()) == 1
        running.compile_seconds = 10  # as if in the middle of that group's first case
        wait_for(groups[6][0].shape["V"])
        tasks = lookahead.first([Case(mask_args([[0] * 4321]))])
        assert lookahead.is_at_work_on([*tasks, untried := Task(groups[0][0])])
        assert tasks[0].tried.wait(60)
        assert (tmp_path / "4321").exists()
        assert not lookahead.is_at_work_on(tasks)
        assert [next(ahead) for _ in range(5)] == groups[1:6]
        assert len(forked()) == 2
        ahead.close()
        assert not lookahead.is_at_work_on([untried])
        assert len(forked()) == 1
