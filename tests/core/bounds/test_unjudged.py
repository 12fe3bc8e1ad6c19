"""What proves nothing is not judged, and all the rest is."""

import math

import pytest
import torch

from kernelfuzz._core.bounds.derive import derive

INF, NAN = math.inf, math.nan


def half_written(x):
    out = torch.empty_like(x)
    out[0] = x[0] * 3
    return out


@pytest.mark.parametrize(
    ("reference", "values", "unjudged"),
    [
        (lambda x: (x.half() * x.half()).float().clamp(max=1), [3, 300], [False, True]),
        (lambda x: (x.double() ** 2).sqrt().float(), [3, 1e30], [False, True]),
        (torch.log, [0, -1], [False, True]),
        (lambda x: x / x, [1, 0], [False, True]),
        (half_written, [1, 2], [False, True]),
        (lambda x: x.to(torch.float8_e4m3fn), [450, 500], [False, True]),
        (lambda x: x.to(torch.int8), [127.5, 128], [False, True]),
        (lambda x: x.flip(0).half(), [NAN, -INF], [False, False]),
        (lambda x: (x * 0.3 + 1).exp(), [-INF, NAN], [False, True]),
        (lambda x: (x * 0.3).softmax(0), [-INF, 1], [False, False]),
        (lambda x: x.softmax(0), [-INF, -INF], [True, True]),
        (lambda x: torch.where(x > 0, x.log(), 0), [2, -1], [False, False]),
        (lambda x: (x * 0.3).topk(2).indices, [3, 2, 2], [False, True]),
        (lambda x: torch.arange(2.0)[(x * 0.3).view(2, 2).argmax(1)], [1, 2, 2, 2], [False, True]),
    ],
)
def test_which_elements_are_judged(reference, values, unjudged):
    x = torch.tensor(values, dtype=torch.float32)
    bound = derive(reference, (x,), {}).returned
    assert bound.unjudged.tolist() == unjudged
    assert not bound.outside(reference(x)).any()
    assert bound.outside(torch.full(bound.value.shape, 99)).equal(~bound.unjudged)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x if x.sum() > 0.3 else -x,
        lambda x: x if (x.sum() - 0.3).item() > 0 else -x,
        lambda x: x[x.cumsum(0) > 0.3],
        lambda x: x * (x.cumsum(0) > 0.3).tolist()[1],
    ],
)
def test_control_flow_is_followed_unless_it_could_go_either_way(reference):
    clear = derive(reference, (torch.tensor([0.5, 0.2]),), {})
    assert clear.doubt is None
    assert not clear.returned.unjudged.any()
    close = derive(reference, (torch.tensor([0.1, 0.2]),), {})
    assert "test_unjudged.py" in close.doubt
    assert close.returned.unjudged.all()


def test_a_number_taken_with_item_keeps_its_error():
    x = torch.tensor([1e4, 0.3, -1e4])
    bound = derive(lambda x: x.abs() * max(x.sum().item() / 2, 1e-6), (x,), {}).returned
    assert not bound.unjudged.any()
    assert not bound.outside(x.abs() * 0.15).any()
    assert bound.outside(x.abs() * 0.2).all()


def test_a_sum_that_cancels_is_too_wide():
    x = torch.tensor([[[1e8, 0.5, -1e8]], [[1, 0.5, -1]]])
    assert derive(lambda x: x.sum(-1), (x,), {}).returned.too_wide().tolist() == [[True], [False]]
