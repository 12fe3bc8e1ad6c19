"""Two targets on the same cases."""

from pathlib import Path

import pytest
import torch

from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._tools.compare.difference import difference, ulps

from helpers import mask_args, read_json

REVERSED = """
from targets.selections import reference

def select(scores, ks, ke, k):
    ids = reference(scores, ks, ke, k)
    return ids.sort(descending=True).values
"""
NARROW = """
import kernelfuzz
from targets.masks import reference

@kernelfuzz.target("top_k_top_p", sizes={"V": range(16, 200, 16)}, layouts=(), nan_rows=True)
def mask(logits, k, p):
    return reference(logits, k, p)
"""


def diff(cli, op, a, b, *words):
    a, b = (name if ".py:" in name else f"targets.{name}" for name in (a, b))
    result = cli("diff", op, a, b, "--seed", 0, "--cases", 30, "--json", "r.json", *words)
    return result, read_json("r.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "a", "b", "verdict", "how"),
    [
        ("top_k_top_p", "masks:reference", "masks:promises_first", "identical", "bit for bit"),
        ("top_k_top_p", "masks:reference", "masks:thresholds", "different", "the tie rule"),
        ("window_top_k", "selections:reference", "mine.py:select", "different", "right: order"),
        ("mqa_logits", "logits:reference", "logits:scales_first", "different", "ulp"),
        ("sample", "samplers:gumbel", "samplers:inverse_cdf", "different", "random draws"),
    ],
)
def test_right_targets_are_told_apart(cli, op, a, b, verdict, how):
    Path("mine.py").write_text(REVERSED)
    result, report = diff(cli, op, a, b, *["--cases", 8] * (op == "sample"))
    assert (result.exit_code, report["verdict"]) == (0, verdict)
    assert how in result.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_wrong_one_is_named_with_a_small_case(cli):
    result, report = diff(cli, "top_k_top_p", "masks:reference", "masks:drops_ties", "-x")
    assert (result.exit_code, report["verdict"]) == (1, "B wrong")
    assert "A is right on this case" in result.stdout
    (finding,) = report["findings"]
    assert read_json(finding["case"])["args"]["logits"]["shape"] in ([1, 2], [1, 3])


@pytest.mark.slow
def test_agreeing_is_not_being_right(cli):
    result, report = diff(cli, "top_k_top_p", "masks:changes_k", "masks:changes_k", "-x")
    assert (result.exit_code, report["verdict"]) == (1, "both wrong")


@pytest.mark.slow
def test_only_what_both_take_is_drawn(cli):
    Path("mine.py").write_text(NARROW)
    result, report = diff(cli, "top_k_top_p", "masks:reference", "mine.py:mask")
    assert (result.exit_code, [run["skipped"] for run in report["runs"]]) == (0, [{}, {}])
    result, report = diff(cli, "top_k_top_p", "masks:reference", "unruly:accepts_nothing")
    assert (result.exit_code, "nothing was checked" in result.stderr) == (2, True)


def test_a_moved_cutoff_is_no_tie():
    op, args = find_operation("top_k_top_p"), mask_args([[2, 1, 0]], p=[0.9])
    one, other = ({"out": torch.tensor([row])} for row in ([2, 1, 0.0], [2, 1, -torch.inf]))
    assert "top-p" in difference(op, args, (one, one), (other, other))[0]


def test_routers_differ_in_their_experts_or_else_in_rounding():
    op, args = find_operation("moe_gate"), {"logits": torch.zeros(1, 2)}
    half = torch.tensor([[0.5]])
    first, second = ({"weights": half, "ids": torch.tensor([[expert]])} for expert in (0, 1))
    heavier = first | {"weights": half.nextafter(half + 1)}
    assert "tie rule" in difference(op, args, (first, first), (second, second))[0]
    assert difference(op, args, (first, first), (heavier, heavier)) == ("rounding", 1)


def test_ulps_count_through_zero():
    least = torch.tensor([2.0**-24], dtype=torch.float16)
    assert ulps(-least, 2 * least) == 3
