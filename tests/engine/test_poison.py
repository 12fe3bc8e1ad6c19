"""What a target finds in memory that it has allocated but not written."""

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._engine.execute.poison import DirtyAllocations

from helpers import InProcess, mask_args

ALLOCATORS = {
    "empty": lambda dtype: torch.empty(3, 5, dtype=dtype),
    "empty_like": lambda dtype: torch.empty_like(torch.zeros(3, 5), dtype=dtype),
    "empty_strided": lambda dtype: torch.empty_strided((3, 5), (5, 1), dtype=dtype),
    "new_empty": lambda dtype: torch.zeros(1).new_empty(3, 5, dtype=dtype),
}
FLOATS = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
]
INTEGERS = [getattr(torch, f"{sign}int{width}") for sign in ("", "u") for width in (8, 16, 32, 64)]
COMPLEX = [torch.complex64, torch.complex128]


def allocated(dtype, high=False):
    with DirtyAllocations(high):
        return [allocate(dtype) for allocate in ALLOCATORS.values()]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_are_nan(dtype):
    assert all(tensor.float().isnan().all() for tensor in allocated(dtype))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_both_parts_of_complex_numbers_are_nan(dtype):
    assert all(torch.view_as_real(tensor).isnan().all() for tensor in allocated(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_the_largest(dtype):
    for tensor in allocated(dtype):
        assert set(tensor.flatten().tolist()) == {torch.iinfo(dtype).max}


def test_both_nibbles_of_fp4_are_the_largest():
    tensors = allocated(torch.float4_e2m1fn_x2)
    assert all((tensor.view(torch.uint8) == 0x77).all() for tensor in tensors)


def test_a_bool_is_true_in_some_cases_and_false_in_others():
    assert all(tensor.all() for tensor in allocated(torch.bool))
    assert not any(tensor.any() for tensor in allocated(torch.bool, high=True))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *COMPLEX, torch.float4_e2m1fn_x2], ids=str)
def test_the_other_poison_is_one_high_byte(dtype):
    assert all((tensor.view(torch.uint8) == 0x7F).all() for tensor in allocated(dtype, high=True))


def test_what_is_initialised_stays_as_it_is():
    with DirtyAllocations():
        assert not torch.zeros(3).any()


def test_a_target_runs_under_the_poison():
    def counts_on_zeros(logits, k, p):
        return logits + torch.empty(1, dtype=torch.float8_e5m2).float()

    outcome = InProcess("top_k_top_p", counts_on_zeros).run(Case(mask_args([[1, 0]])))
    assert outcome.fault.kind == "invalid"
