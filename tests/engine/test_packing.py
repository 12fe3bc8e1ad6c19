"""Targets that no other process can import by name."""

import functools
import threading
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._engine.execute import packing
from kernelfuzz._engine.execute.targets import name_of
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._ops.catalogue import find_operation

from helpers import mask_args
from targets import masks, unruly

TIES = Case(mask_args([[1, 0, 0]], k=[2]), {"logits": Layout(padding=1)})
pytestmark = pytest.mark.slow


def running(function):
    return Worker(find_operation("top_k_top_p"), name_of(function), "cpu", 1e-6)


def kind_of_fault(function):
    with running(function) as worker:
        fault = worker.run(TIES).fault
    return fault and fault.kind


def through(function, logits, k, p):
    return function(logits, k, p)


def test_partials_of_one_function_stay_apart():
    right, wrong = (functools.partial(through, f) for f in (masks.reference, masks.drops_ties))
    assert name_of(right) != name_of(wrong)
    assert (kind_of_fault(right), kind_of_fault(wrong)) == (None, "wrong")


def test_a_lambda_takes_its_tensors_along():
    zero = torch.zeros((), dtype=torch.float8_e4m3fn)
    assert kind_of_fault(lambda x, k, p: masks.reference(x + zero.float(), k, p)) is None


def test_a_closure_and_its_partial_keep_their_contract():
    @kernelfuzz.target("top_k_top_p", sizes={"V": [3]}, accepts=lambda x, k, p: k is None)
    def narrow(logits, k, p, unused=None):
        return logits

    for function in (narrow, functools.partial(narrow, unused=1)):
        with running(function) as worker:
            assert list(worker.contract.sizes["V"]) == [3]
            assert "declines" in worker.run(TIES).skipped


def test_a_closure_launches_a_modules_kernel_or_its_own():
    @triton.jit
    def own(ptr, offset, HOW: tl.constexpr):
        tl.store(ptr + offset, 0.0)

    def launching(kernel):
        def target(logits, k, p):
            kernel[(1,)](logits, logits.shape[1], "store")
            return masks.reference(logits, k, p)

        return target

    assert [kind_of_fault(launching(kernel)) for kernel in (unruly._touch, own)] == ["memory"] * 2


def test_an_operation_can_be_packed_too():
    op = find_operation("top_k_top_p")
    renamed = replace(op, name="packed_mask", bundled=False)
    assert packing.pack(renamed, renamed.name) == "packed_mask"
    with Worker(renamed, "targets.masks:drops_ties", "cpu", 1e-6) as worker:
        assert worker.run(TIES).fault.kind == "wrong"


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(SetupError, match=r"<lambda> runs in another process.*lock"):
        name_of(lambda logits, k, p: lock)
