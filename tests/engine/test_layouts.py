"""Layouts that a target has to take or may refuse, and the faults that only some layouts show."""

import pytest

from kernelfuzz._core.case import Case
from kernelfuzz._core.layout import Layout

from helpers import InProcess, mask_args, small_specs
from targets import logits, masks

STRIDED = Case(mask_args([[3, 2, 1]] * 2), {"logits": Layout(step=2)})


def first_failure(target, count=60):
    for spec in small_specs(target.op.name, target.contract, count):
        if fault := target.run(spec).fault:
            return spec, fault
    return None


@pytest.mark.parametrize("required", [[], ["padded"]])
def test_a_layout_that_is_not_required_may_be_refused(required):
    outcome = InProcess("top_k_top_p", masks.from_below, required_layouts=required).run(STRIDED)
    assert outcome.fault is None
    assert "columns must be contiguous" in outcome.refusal


def test_refusing_a_required_layout_is_a_fault():
    outcome = InProcess("top_k_top_p", masks.from_below, required_layouts=["strided"]).run(STRIDED)
    assert (outcome.fault.kind, outcome.refusal) == ("error", None)


def test_a_required_layout_is_drawn_even_if_layouts_leaves_it_out():
    target = InProcess("top_k_top_p", masks.from_below, layouts=[], required_layouts=["strided"])
    spec, fault = first_failure(target)
    assert (spec.layouts["logits"].kinds(), fault.kind) == ({"strided"}, "error")
    assert first_failure(InProcess("top_k_top_p", masks.from_below, layouts=["strided"])) is None


@pytest.mark.parametrize("kind", ["inner_padded", "permuted"])
def test_a_kernel_that_assumes_packed_heads_is_caught(kind):
    spec, fault = first_failure(
        InProcess("mqa_logits", logits.assumes_packed_heads, layouts=[kind])
    )
    assert spec.layouts["q"].kinds() == {kind}
    assert fault.kind in ("wrong", "invalid")
    assert first_failure(InProcess("mqa_logits", logits.reference, layouts=[kind]), 20) is None


def test_padded_rows_do_not_show_that():
    target = InProcess("mqa_logits", logits.assumes_packed_heads, layouts=["padded", "offset"])
    assert first_failure(target, 30) is None
