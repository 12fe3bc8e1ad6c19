import math

import pytest
import torch

from kernelfuzz._core.bounds.derive import Allowances, ReferenceRaised, derive
from kernelfuzz._core.errors import SetupError


def test_the_structure_of_the_result_is_kept():
    x = torch.randn(3, 4).bfloat16()
    returned = derive(lambda x: {"a": (x + 1, None), "b": [x.argmax(), 7]}, (x,), {}).returned
    assert returned["a"][0].dtype == torch.bfloat16
    assert returned["a"][0].value.dtype == torch.float64
    assert returned["a"][1] is None
    assert returned["b"][0].value == x.argmax()
    assert returned["b"][1] == 7


def test_a_write_through_a_view_is_reported_and_the_argument_is_left_alone():
    def store(x, *, cache, slots):
        cache.view(-1, 2)[slots] = x * 3

    cache, x = torch.full((2, 2, 2), math.nan), torch.tensor([[0.1, 0.2]])
    derivation = derive(store, (x,), {"cache": cache, "slots": torch.tensor([2])})
    assert cache.isnan().all()
    assert list(derivation.updated) == ["cache"]
    bound = derivation.updated["cache"]
    assert bound.written.flatten().tolist() == [False] * 4 + [True] * 2 + [False] * 2
    assert bound.outside(cache).equal(bound.written)
    store(x, cache=cache, slots=torch.tensor([2]))
    assert not bound.outside(cache).any()
    assert bound.outside(cache.nan_to_num()).equal(~bound.written)


def test_an_error_of_the_reference_is_told_from_a_missing_rule():
    with pytest.raises(ReferenceRaised) as raised:
        derive(torch.matmul, (torch.ones(2, 3), torch.ones(2, 3)), {})
    assert isinstance(raised.value.__cause__, RuntimeError)

    def reference(x):
        return torch.lgamma(x)

    with pytest.raises(SetupError, match=r"lgamma.*test_derive.py:\d+ \(return .*tolerance="):
        derive(reference, (torch.ones(2),), {})


def test_a_bad_allowance_is_refused():
    with pytest.raises(SetupError, match="intermediates"):
        Allowances(intermediates=torch.int8)
    with pytest.raises(SetupError, match="tanh_bits"):
        Allowances(tanh_bits=0)
