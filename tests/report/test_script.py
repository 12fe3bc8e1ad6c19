"""Reproducers. ops/test_conformance.py runs one for each operation."""

import pytest

from helpers import write_case


@pytest.mark.parametrize("fill", ["high", "low", "nan"])
def test_a_script_runs_whatever_surrounds_its_tensors(cli, tmp_path, fill):
    logits = {"data": [[3, 2, 1]] * 2, "layout": {"padding": 1, "fill": fill}}
    case = write_case(tmp_path / "case.json", logits=logits, k=[1, 1])
    script = cli("show", case, "--script", "--target", "targets.masks:reference").output
    exec(compile(script, "script", "exec"), names := {})
    assert names["out"].isfinite().sum() == 2


def test_a_routers_script_checks_a_promised_order(cli, tmp_path):
    case = write_case(tmp_path / "case.json", "moe_gate", logits=[[0, 1]], k=2, renormalize=True)
    script = cli("show", case, "--script", "--target", "targets.routers:unsorted_top_k").output
    with pytest.raises(AssertionError, match="out of order"):
        exec(compile(script, "script", "exec"), {})
