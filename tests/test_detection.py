"""The generators and verdicts together: every faulty kernel is caught, and no correct one."""

import pytest

from helpers import first_fault
from targets import (
    chains,
    grouped_routers,
    indexers,
    logits,
    masks,
    mxfp4,
    pages,
    routers,
    samplers,
    selections,
    w8a8,
)

SUITES = {
    "top_k_top_p": masks,
    "sample": samplers,
    "speculative_sample": chains,
    "window_top_k": selections,
    "mqa_logits": logits,
    "paged_mqa_logits": pages,
    "indexer": indexers,
    "moe_gate": routers,
    "grouped_moe_gate": grouped_routers,
    "w8a8_gemm": w8a8,
    "mxfp4_gemm": mxfp4,
}


def targets(kind):
    return [
        pytest.param(op, module, name, id=f"{op}-{name}")
        for op, module in SUITES.items()
        for name in getattr(module, kind)
    ]


def short_name(module, name):
    return f"{module.__name__.removeprefix('targets.')}:{name}"


@pytest.mark.parametrize(("op", "module", "name"), targets("FAULTY"))
def test_a_faulty_kernel_is_caught(op, module, name):
    fault = first_fault(op, short_name(module, name), cases=600)
    assert fault is not None
    assert fault.kind in module.FAULTY[name]


@pytest.mark.parametrize(("op", "module", "name"), targets("CORRECT"))
def test_a_correct_kernel_is_not_accused(op, module, name):
    assert first_fault(op, short_name(module, name), cases=60 if "sample" in op else 200) is None
