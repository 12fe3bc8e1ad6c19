"""The layouts that one ignored stride fails on count as one finding."""

from types import SimpleNamespace

import pytest

from kernelfuzz._engine.search.grouping import Group, Needs


def needs(*layouts):
    return Needs(frozenset(layouts), frozenset(), {}, None)


def absorbs(first, kind, second, known=None):
    finding = SimpleNamespace(kind="wrong", known=known, count=1)
    return Group(finding, {("wrong", "a")}, needs(*first)).absorb((kind, "b"), kind, needs(*second))


@pytest.mark.parametrize("kind", ["invalid", "memory", "crash"])
@pytest.mark.parametrize("other", ["padded x", "transposed x", "strided x", "huge_stride x"])
def test_a_tensor_that_is_taken_for_contiguous_is_one_fault(kind, other):
    assert absorbs(["padded x"], kind, [other])
    assert not absorbs(["padded x"], kind, [other], known="an open report")


@pytest.mark.parametrize("kind", ["invalid", "crash"])
def test_an_offset_that_wraps_is_one_fault_wherever_it_lands(kind):
    assert absorbs(["huge_batch x"], kind, ["huge_batch x"])
    assert not absorbs(["huge_batch x"], kind, ["huge_batch x"], known="an open report")
    assert not absorbs(["huge_batch x"], kind, ["huge_batch y"])


@pytest.mark.parametrize(
    ("first", "kind", "second"),
    [
        (["padded x"], "wrong", ["padded y"]),
        (["padded x"], "wrong", ["offset x"]),
        (["padded x"], "wrong", []),
        (["padded x"], "hang", ["strided x"]),
        (["huge_stride x", "padded x"], "wrong", ["padded x"]),
        ([], "wrong", ["padded x"]),
    ],
)
def test_another_tensor_an_alignment_or_a_wrapped_offset_is_another_fault(first, kind, second):
    assert not absorbs(first, kind, second)
