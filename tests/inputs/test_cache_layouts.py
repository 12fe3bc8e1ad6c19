"""KV caches lie as servers have them: heads first, and with K and V interleaved."""

import pytest
import torch

from kernelfuzz import tensor
from kernelfuzz._core.layout import Layout

from in_process import define, first_failure

CACHE = tensor("blocks", "P", "G", "D", buffer="kv", cache=True)


def difference(k, v):
    return k - v


def with_strides(strides_of):
    """A kernel that works out where the elements of V lie, and reads what its buffer has there."""

    def kernel(k, v):
        return k - v.as_strided(v.shape, strides_of(v))

    return kernel


def positions_first(v):
    return v.stride(0), *torch.empty(v.shape).stride()[1:]


def blocks_back_to_back(v):
    return v[0].numel(), *v.stride()[1:]


@pytest.fixture
def op():
    sizes = {axis: [2, 3] for axis in CACHE.axes}
    return define(arguments={"k": CACHE, "v": CACHE}, reference=difference, sizes=sizes)


@pytest.mark.parametrize(
    ("kind", "strides_of", "other"),
    [("heads_first", positions_first, "shared"), ("shared", blocks_back_to_back, "heads_first")],
)
def test_each_layout_shows_its_own_fault(op, kind, strides_of, other):
    spec, fault = first_failure(op, with_strides(strides_of), layouts=[kind])
    assert spec.layouts["k"].kinds() == spec.layouts["v"].kinds() == {kind}
    assert fault.kind == "wrong"
    assert first_failure(op, with_strides(strides_of), 30, layouts=[other]) is None


def test_a_kernel_that_follows_the_strides_passes(op):
    assert first_failure(op, difference, layouts=["heads_first", "shared", "huge_stride"]) is None


def test_only_four_axes_can_lie_heads_first():
    layout = Layout(heads_first=True)
    assert layout.strides((5, 4, 3, 2), 2) == (24, 2, 8, 1)
    assert (layout.fits(4), layout.fits(3)) == (True, False)
