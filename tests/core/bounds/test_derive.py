import contextlib
import math

import pytest
import torch
from core.bounds.references import REFERENCES
from torch.utils._pytree import tree_leaves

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


def test_a_missing_rule_is_reported_even_if_the_reference_catches_it():
    def reference(x):
        with contextlib.suppress(Exception):
            return x + torch.rand_like(x)

    with pytest.raises(SetupError, match="rand_like"):
        derive(reference, (torch.ones(2),), {})


def test_a_module_in_inference_mode_with_captured_tensors_is_followed():
    layer, x = torch.nn.Linear(8, 4).bfloat16(), torch.randn(2, 3, 8).bfloat16()
    reference = torch.inference_mode()(lambda x: layer(x).mT.reshape(-1).float().softmax(0))
    bound = derive(reference, (x,), {}).returned
    assert not bound.outside(reference(x)).any()
    assert bound.outside(reference(x) * 1.2).all()


def test_fp8_written_into_a_cache_of_bytes_is_bounded_as_bytes():
    def store(x, cache):
        cache.view(torch.float8_e4m3fn)[1] = (x / 0.3).to(torch.float8_e4m3fn)

    x, cache = torch.tensor([5.1, 5.2]), torch.zeros(2, 2, dtype=torch.uint8)
    bound = derive(store, (x, cache), {}).updated[1]
    assert (bound.high - bound.low).tolist() == [[0, 0], [1, 0]]
    assert bound.written.tolist() == [[False, False], [True, True]]
    assert not bound.unjudged.any()


def test_large_integers_are_kept_exactly():
    def reference(x):
        out = torch.empty(3, dtype=torch.int64)
        out[:2] = x + 1
        return out

    bound = derive(reference, (torch.tensor([2**60, 5]),), {}).returned
    assert bound.outside(torch.tensor([2**60, 6, 0])).tolist() == [True, False, False]


@pytest.mark.parametrize("name", REFERENCES)
def test_a_batch_without_rows_is_followed(name):
    reference, maker = REFERENCES[name]
    args = maker(torch.randn, 0, 4)
    try:
        expected = tree_leaves(reference(*args))
    except RuntimeError:
        with pytest.raises(ReferenceRaised):
            derive(reference, args, {})
    else:
        bounds = tree_leaves(derive(reference, args, {}).returned)
        assert [each.low.shape for each in bounds] == [each.shape for each in expected]


def test_a_custom_operator_is_followed_as_far_as_it_is_written_in_torch():
    with torch.library._scoped_library("bounds_test", "DEF") as library:
        library.define("scale(Tensor(a!) x, bool opaque) -> ()")

        def scale(x, opaque):
            x.mul_(0.3 if not opaque else x.data_ptr())

        library.impl("scale", scale, "CompositeExplicitAutograd")
        x = torch.randn(4)
        bound = derive(torch.ops.bounds_test.scale, (x, False), {}).updated[0]
        assert not bound.outside(x * 3 / 10).any()
        assert bound.outside(x * 0.3001).all()
        with pytest.raises(SetupError, match="data_ptr"):
            derive(torch.ops.bounds_test.scale, (x, True), {})
