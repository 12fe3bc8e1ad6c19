"""The common contract under which `diff` draws: what it gives, both targets take."""

import pytest
import torch

from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.contract import common
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.legality import is_legal
from kernelfuzz._core.operation import sizes
from kernelfuzz._engine.search.shrink import as_case
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of

from helpers import small_specs, with_usual_sizes

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def contracts(name, *terms):
    op = find_operation(name)
    return [with_usual_sizes(op, contract_of(op, one)) for one in terms]


def drawn(name, contract, count=40):
    return [as_case(spec) for spec in small_specs(name, contract, count)]


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("w8a8_gemm", {}, {"per_tensor": ["a"]}),
        ("w8a8_gemm", {"per_tensor": ["a"]}, {"per_tensor": ["b"]}),
        ("w8a8_gemm", {}, {"dtypes": [torch.int8]}),
        ("w8a8_gemm", {"out_dtypes": [HALF, BFLOAT]}, {"out_dtypes": [BFLOAT, FLOAT]}),
        ("w8a8_gemm", {"shapes": [(1, 2, 16), (3, 4, 17)]}, {"sizes": {"K": range(16, 99, 16)}}),
        ("w8a8_gemm", {"options": ["split_k", "preshuffled"]}, {"options": ["split_k"]}),
        ("mxfp4_gemm", {"lowest_scale": 2}, {"lowest_scale": 126}),
        ("mxfp4_gemm", {}, {"sizes": {"K/32": [2, 3]}}),
        ("mxfp4_gemm", {"sizes": {"K/2": range(32, 2**40, 32)}}, {"sizes": {"K/32": [2, 3, 4]}}),
        ("window_top_k", {}, {"starts": "zero"}),
        ("window_top_k", {"negative_lengths": True, "nan_rows": True}, {}),
        ("mqa_logits", {"sizes": {"H": [4, 8]}}, {"starts": "zero"}),
        ("paged_mqa_logits", {"wild_unused_ids": True}, {"sizes": {"P": [16]}}),
        ("moe_gate", {}, {"dtypes": [HALF]}),  # no dtypes at all stand for every one
        ("top_k_top_p", {"dtypes": [FLOAT, HALF]}, {"dtypes": [HALF, BFLOAT]}),
        ("top_k_top_p", {}, {"reads_padding": True}),
        ("top_k_top_p", {"layouts": ["padded", "offset"]}, {"layouts": ["padded"]}),
    ],
)
def test_both_targets_take_what_is_drawn(name, one, other):
    op, pair = find_operation(name), contracts(name, one, other)

    def both_take(case):
        return all(is_legal(op, contract, case) for contract in pair)

    assert not all(map(both_take, map(as_case, small_specs(name, pair[0], 200))))
    for order in (pair, pair[::-1]):
        assert all(map(both_take, drawn(name, common(order), 20)))


def test_only_shapes_that_both_list_are_drawn():
    shapes = [(1, 2, 3), (4, 5, 6), (7, 8, 9)]
    both = common(contracts("w8a8_gemm", {"shapes": shapes[:2]}, {"shapes": [[4, 5, 6]]}, {}))
    found = (sizes(find_operation("w8a8_gemm"), case.args) for case in drawn("w8a8_gemm", both, 9))
    assert {(one["M"], one["N"], one["K"]) for one in found} == {(4, 5, 6)}


def test_no_draw_is_rarer_than_the_coarser_noise_resolves():
    name = "speculative_sample"
    coarse, fine = contracts(name, {"noise_bits": 16}, {"noise_bits": 32})

    def hashes(contract):
        return [content_hash(find_operation(name), case) for case in drawn(name, contract, 20)]

    assert hashes(common([fine, coarse])) == hashes(common([coarse, fine])) == hashes(coarse)
    assert hashes(coarse) != hashes(fine)


@pytest.mark.parametrize(
    ("one", "other", "what"),
    [
        ({"sizes": {"K": [8]}}, {"sizes": {"K": range(9, 2**40)}}, "K"),
        ({"dtypes": [torch.int8]}, {"dtypes": [torch.float8_e4m3fn]}, "dtypes"),
        ({"out_dtypes": [HALF]}, {"out_dtypes": [FLOAT]}, "out_dtypes"),
        ({"shapes": [(1, 2, 3)]}, {"shapes": [(3, 2, 1)]}, "shapes"),
    ],
)
def test_contracts_with_nothing_in_common_say_so(one, other, what):
    with pytest.raises(SetupError, match=f"no {what} in common"):
        common(contracts("w8a8_gemm", one, other))


def test_the_released_names_of_layouts_are_still_accepted():
    old = {"layouts": ["far", "vast"], "required_layouts": ["far_columns"]}
    (contract,) = contracts("top_k_top_p", old)
    assert contract.layouts == ("huge_stride", "huge_batch", "huge_column_stride")
