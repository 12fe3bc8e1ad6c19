"""No right evaluation falls outside its bound. benchmarks/bounds.py runs the same at length."""

import random

import pytest
import torch
import torch.nn.functional as F
from core.bounds.compositions import check
from core.bounds.hostile import DTYPES, drawer
from core.bounds.references import REFERENCES
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.bounds import attention, blocks, shortcuts
from kernelfuzz._core.bounds.derive import derive


@pytest.mark.slow
def test_reordered_fused_and_more_precise_evaluations_of_random_programs_pass():
    bounds, alarms = zip(*map(check, range(300)), strict=True)
    assert not any(alarms)
    blind = [(bound.unjudged | bound.too_wide()).float().mean() for bound in bounds]
    assert sum(blind) / len(blind) < 0.25  # or passing would say little


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_passes_its_own_bound_whole_and_in_blocks(name, monkeypatch):
    reference, maker = REFERENCES[name]
    for seed, dtype in enumerate(DTYPES):
        args = maker(drawer(random.Random(seed), dtype), 3, 10)
        whole = derive(reference, args, {})
        with monkeypatch.context() as patch:
            patch.setattr(blocks, "block_size", lambda tensor: 20)
            split = derive(reference, args, {})
        outputs = [*tree_leaves(reference(*args)), *(args[each] for each in whole.updated)]
        bounds = ([*tree_leaves(each.returned), *each.updated.values()] for each in (whole, split))
        for output, one, other in zip(outputs, *bounds, strict=True):
            assert not one.outside(output).any()
            assert not other.outside(output).any()
            if output.is_floating_point():
                torch.testing.assert_close(
                    one.value, other.value, rtol=1e-3, atol=0, equal_nan=True
                )


@pytest.mark.parametrize("last_value", [1, torch.inf])
@pytest.mark.parametrize(("rows", "columns"), [(10, 10), (7, 12), (12, 7)])
def test_causal_attention_has_the_bound_of_its_mask(rows, columns, last_value, monkeypatch):
    monkeypatch.setitem(attention._CAUSAL_ROWS, "cpu", 3)
    generator = torch.Generator().manual_seed(0)
    args = tuple(torch.randn(1, 2, n, 8, generator=generator) for n in (rows, columns, columns))
    args[2][..., -1, 0] = last_value
    causal, masked = (
        derive(lambda *args, how=how: F.scaled_dot_product_attention(*args, **how), args, {})
        for how in ({"is_causal": True}, {"attn_mask": torch.ones(rows, columns).tril().bool()})
    )
    for end in ("low", "high"):
        ends = (getattr(each.returned, end) for each in (causal, masked))
        torch.testing.assert_close(*ends, rtol=2e-7, atol=0)


def under_autocast(x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ y.T


def with_gradient(x, y):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x.pow(2) * y).sum(), x)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, y: (x + y, x - 0.3, 3 * x, x / y, x.pow(3), torch.rsqrt(x.abs()), x.softmax(0)),
        lambda x, y: (x.abs().pow(y), x.float(), x.to(y.half()), x.to(torch.int8), x.to(x.dtype)),
        lambda x, y: (x @ y[0], x[0] @ y.T, x[None] @ y.T.expand(3, 6, 4), x.view(2, 2, 6) @ y.T),
        lambda x, y: (x.view(2, 1, 2, 6) @ y.view(2, 6, 2), x.chunk(2)[1] * y.unbind(0)[2]),
        lambda x, y: (x.clamp(-0.1, 0.2), x.clamp(max=y), x.amax(), x.amax(dim=0), x.mean()),
        lambda x, y: (x.mean(0, keepdim=True), x.softmax(dim=1), x.softmax(1, torch.float16)),
        lambda x, y: (x.add(y, alpha=0.3), x + True, x * y[0, 0].double(), x.half() * y[0, 0]),
        under_autocast,
        with_gradient,
    ],
)
def test_a_shortcut_leads_to_the_same_bound(reference, monkeypatch):
    def bounds():
        derivation = derive(lambda x, y: reference(x * 0.3, y), tuple(args), {})
        return [(each.low, each.high) for each in tree_leaves(derivation.returned)]

    args = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    short = bounds()
    monkeypatch.setattr(shortcuts, "OPERATORS", {})
    torch.testing.assert_close(short, bounds(), rtol=2e-7, atol=0)


def test_attention_under_autocast_may_round_its_operands():
    reference = torch.autocast("cpu", torch.bfloat16)(F.scaled_dot_product_attention)
    args = tuple(5 * torch.randn(3, 1, 2, 8, 8, generator=torch.Generator().manual_seed(0)))
    assert not derive(reference, args, {}).returned.outside(reference(*args)).any()
