"""Races between programs, and reads of what nothing wrote, in Triton's interpreter."""

import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._engine.execute.conflicts import READS, UPDATES, WRITES, Access, AccessLog
from kernelfuzz._engine.execute.messages import BRIEF

from helpers import campaign, python, worker
from targets import racing

ROWS = Case({"x": torch.randn(12, 5, generator=torch.Generator().manual_seed(0))})


def fault_of(target, case=ROWS, effort=1, op=racing.SUMS):
    with worker(op, f"racing:{target}") as running:
        outcome = running.run(case, effort=effort)
    assert not outcome.skipped
    return outcome.fault


def lines_in(text):
    source = Path(racing.__file__).read_text().splitlines()
    return [source[int(line) - 1].strip() for line in re.findall(r"racing\.py:(\d+)", text)]


@pytest.mark.parametrize(
    ("target", "story", "lines"),
    [
        (
            "loses_updates",
            r"program 0 writes out\[0\] .*, and program \d+ (reads|writes) it",
            ["tl.store(out + lanes, total)", "out + lanes"],
        ),
        (
            "unlocks_too_early",
            r"program 0 writes out\[0\] .*, and program \d+ (reads|writes) it",
            ["tl.store(out + lanes, total)", "out + lanes"],
        ),
        (
            "sums_in_the_last_program",
            r"program 0 writes scratch\[0, 0\] .*, and program 11 reads it",
            ["tl.store(scratch", "total += tl.load(scratch"],
        ),
        (
            "clears_in_the_first_program",
            r"program 0 writes out\[0\] .*, and program \d+ atomically updates it",
            ["tl.store(out + lanes, 0.0)", "tl.atomic_add"],
        ),
    ],
)
def test_a_race_is_found_with_its_element_programs_and_lines(target, story, lines):
    fault = fault_of(target, effort=BRIEF)
    assert fault.kind == "unstable"
    assert fault.cause.startswith("races at racing.py:")
    assert re.search(story, fault.message), fault.message
    assert all(part in line for part, line in zip(lines, lines_in(fault.message), strict=True))


@pytest.mark.parametrize(
    "target",
    [
        "locks",
        "adds_atomically",
        "sums_in_the_last_to_arrive",
        "waits_for_the_previous_program",
        "all_store_the_sum",
        "shares_what_nobody_uses",
    ],
)
def test_programs_may_share_memory(target):
    assert fault_of(target) is None


def test_the_order_of_float_atomics_breaks_a_promise_of_the_same_bits():
    assert "promises the same bits" in fault_of("promises_the_same_bits").message
    two_terms = Case({"x": ROWS.args["x"][:2]})  # which have one sum in either order
    assert fault_of("promises_the_same_bits", two_terms) is None


def test_an_answer_that_is_wrong_in_the_grids_order_names_the_conflict():
    fault = fault_of("stores_only_its_own_row")
    assert fault.kind == "wrong"
    assert "This may be a race: in _stores_only_its_own_row, program 0 writes" in fault.message


def test_a_reference_does_not_settle_which_row_wins_a_repeated_slot():
    slots = torch.tensor([2, 0, 0], dtype=torch.int32)
    case = Case({"rows": torch.tensor([1.0, 2, 3]), "cache": torch.zeros(4), "slots": slots})
    assert fault_of("pads_with_slot_zero", case, op=racing.STORE) is None


def test_a_read_of_unwritten_memory_shows_though_poison_gives_the_right_answer():
    fault = fault_of("takes_a_flag_for_set")
    assert fault.cause.startswith("reads uninitialised memory at racing.py:")
    assert "reads scratch[0, 0], which nothing has written" in fault.message
    assert lines_in(fault.cause)[0].startswith("if tl.load(scratch")


@pytest.mark.slow
@pytest.mark.parametrize("faulty", ["loses_updates", "takes_a_flag_for_set"])
def test_a_search_saves_a_case_whose_reproducer_fails_only_the_faulty_kernel(faulty, tmp_path):
    report = campaign(racing.SUMS, f"racing:{faulty}", tmp_path, stop_at_first=True)
    (finding,) = report.findings
    assert finding.failures == finding.runs > 0

    def errors(target):
        words = "show", finding.case, "--script", "--target", f"targets.racing:{target}"
        code = python("-m", "kernelfuzz", *words).stdout
        return python("-c", code, CUDA_VISIBLE_DEVICES="").stderr

    assert "AssertionError: out[" in errors(faulty)
    assert "Error" not in errors("locks")


def random_access(draw, program, number):
    verb, width = draw.choice([READS, READS, WRITES, WRITES, UPDATES]), draw.choice([1, 2, 2])
    addresses = width * (draw.randrange(40 // width) + np.array(draw.sample(range(4), 2)))
    values = np.full(2 * width, draw.random() < 0.2, np.uint8).view(f"u{width}")
    ends = int(addresses.min()), int(addresses.max()) + width - 1
    stored = values if verb == WRITES else None
    return Access((program, 0, 0), number, verb, f"k.py:{number}", *ends, width, addresses, stored)


def bytes_of(access):
    return {int(address) + byte for address in access.addresses for byte in range(access.width)}


def clash(one, other):
    if one.program == other.program or one.verb == other.verb == READS:
        return False
    same = one.verb == other.verb == WRITES and one.values.any() == other.values.any()
    return not same and not bytes_of(one).isdisjoint(bytes_of(other))


def test_conflicts_are_found_whenever_a_pair_of_accesses_has_one():
    draw, outcomes = random.Random(0), set()
    for _ in range(500):
        log = AccessLog([random_access(draw, p, number) for p in range(3) for number in (1, 2)])
        expected = any(clash(*pair) for pair in itertools.combinations(log.accesses, 2))
        conflicts = log.conflicts()
        assert bool(conflicts) == expected
        for one in conflicts:
            assert one.first.program < one.second.program
            assert one.address in bytes_of(one.first) & bytes_of(one.second)
        outcomes.add(expected)
    assert outcomes == {False, True}
