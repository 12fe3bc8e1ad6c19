"""Under the rule of each operator that references use, torch passes and a wrong value fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.bounds.derive import derive

# x and y are 6×8 and carry a rounding error. i is [4, 0, 0, 2], and k is a 6×2 index of columns.
CALLS = """
x.t().contiguous().view(2, -1)[:, ::3]
x.as_strided((3, 3), (2, 1), 4).clone()
x.unfold(1, 4, 2) * 3
x.diagonal().expand(2, 6) + 1
torch.cat([x, y.float()], 1), torch.stack([x, y]), torch.vstack([x, y])
x.repeat(2, 1), x.repeat_interleave(2, 0), x[:4].repeat_interleave(i, 0), x.tile(2)
x.flip(0), x.roll(1, 1), x.tril(), x.triu(1), torch.diag_embed(x)
F.pad(x, (1, 2), value=-math.inf), F.pad(x, (1, 1), "reflect"), F.pad(x, (1, 1), "replicate")
x[i], x[:, i], x[i, i], x[i[:, None], i], x.index_select(1, i), x.gather(1, k), F.embedding(i, x)
x[torch.arange(6) % 2 == 0], x.take_along_dim(k, 1), x.take(i)
x.scatter(1, k, y), x.scatter(1, k, 0.3), x.scatter_add(1, k, y), x.index_fill(0, i, 2.0)
x.index_add(0, i, y[:4]), x.index_add(0, i, y[:4], alpha=0.3), x.index_copy(0, i[:2], y[:2])
x.index_put((i,), y[:4], accumulate=True), x.index_put((i[:2],), y[0])
x.scatter_reduce(1, k, y, "amax"), x.scatter_reduce(1, k, y, "sum")
x.masked_scatter(torch.ones(6, 8).tril().bool(), y)
x.mul_(y).add_(1).clamp_(max=2).div_(3).sigmoid_()
torch.add(x, y, out=torch.empty_like(x)), torch.mm(x, y.T, out=x.new_empty(6, 6))
torch.sum(x, 1, out=x.new_empty(0)), torch.max(x, 1, out=(x.new_empty(6), i.new_empty(6)))
x.index_add_(0, i, y[:4]), y.scatter_(1, k, x), x[:, 1].zero_().add_(1), y[2].fill_(0.1)
x.masked_fill_(y > 0, 0.1), y.unsqueeze_(0).transpose_(1, 2)
torch.where(x > y, x, 0.1), x.masked_fill((x > 0) & ~(y < 0) | (x == y), -1e4)
torch.logical_xor(x > 0, y > 0), (x > 0).any(1), (x > -1).all(1), (x > 0).sum(1)
x.clamp(-0.3, 0.3), x.clamp(min=y), x.maximum(y), torch.min(x, y), x.fmax(y), F.relu6(x)
F.hardtanh(x), F.hardswish(x), F.hardsigmoid(x), F.leaky_relu(x), F.elu(x), F.selu(x)
F.mish(x), F.softplus(x, 2.0), F.logsigmoid(x), F.glu(x), F.threshold(x, 0.5, 0.0), F.softsign(x)
x.expm1(), x.exp2(), x.abs().log1p(), x.abs().log10(), x.erf(), x.erfc(), x.atan(), x.tan()
x.sinh(), x.cosh(), x.float().sigmoid().logit(), torch.xlogy(x, y.abs()), torch.logaddexp(x, y)
x**3, x**-2, x.abs() ** 0.3, 2**x, 10.0**x, x.abs() ** y, x.reciprocal(), 1 - x, x**0, x**1
x.lerp(y, 0.3), x.lerp(y, y), x.addcmul(x, y, value=2), x.addcdiv(x, y), x.add(y, alpha=0.3)
x.sign(), x.copysign(y), x.nan_to_num(), x.isfinite(), x.signbit(), torch.ldexp(x, k[:, :1])
x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x % 0.75, x // 0.75, x.round(decimals=1)
x.sum(), x.sum((0, 1), keepdim=True), x.mean(0), x.cumsum(1), x.prod(1), x.nansum(1)
x.var(1), x.std(1, correction=0), torch.var_mean(x, 0), torch.std_mean(x, 1), x.logsumexp(1)
x.norm(dim=1), x.norm(1, 1), x.norm(math.inf, 1), F.cosine_similarity(x, y)
x.amax(1), x.amin(), x.max(), x.min(1), x.aminmax(dim=1), x.argmax(1), x.argmin()
x.sort(), x.sort(dim=0, descending=True, stable=True), x.topk(3), x.topk(2, largest=False)
x.cummax(1).values
y.gather(1, x.topk(2).indices), y[x.argmax(0)], F.one_hot(k, 8) * x[:, None]
torch.zeros_like(x).scatter_(1, x.topk(2).indices, 1.0)
x.softmax(0), x.log_softmax(1), x.softmax(1, dtype=torch.float32)
F.layer_norm(x, (8,)), F.rms_norm(x, (8,), y[0]), F.group_norm(x.view(2, 4, 6), 2)
x @ y.T, x @ y[0], x[0] @ y[0], x[None] @ y.T[None], torch.outer(x[0], y[0])
torch.einsum("ik,jk->ij", x, y), torch.baddbmm(x[:, :6], x[None], y.T[None], beta=0.5, alpha=0.3)
F.conv1d(x[None], y[:, None, :3], y[:, 0], groups=6), F.conv2d(x[None, None], y[None, None, :2, :2])
F.scaled_dot_product_attention(x[None], y[None], y[None], torch.ones(6, 6).tril().bool())
F.scaled_dot_product_attention(x[None], y[None], y[None], torch.arange(6)[None] != 2)
F.scaled_dot_product_attention(x.view(1, 2, 3, 8), y[None, None], y[None, None], enable_gqa=True)
F.cross_entropy(x, k[:, 0], label_smoothing=0.1), F.cross_entropy(x, k[:, 0], y[0].abs())
F.kl_div(x, y.softmax(1), reduction="none"), F.mse_loss(x, y), F.l1_loss(x, y)
F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.dropout(x, training=False)
torch.complex(x.float(), y.float()).conj() * torch.polar(y.float(), x.float())
torch.polar(y.float(), x.float())[i], torch.polar(y.float(), x.float()).real
x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2).float(), (x * 9).to(torch.int8), x.bool()
x.double().exp().to(x.dtype), x.half(), x.to(torch.float8_e4m3fnuz).view(torch.uint8)
(x.float().abs().view(torch.int32) >> 23) & 0xFF
(x.float().view(torch.int32) & 0x7F800000).view(torch.float32)
(x * 2).round().long() % 3, (x * 2).long() // 2, x.long() * 2 + 1, x.long().cumsum(1)
torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0]).to(x)), (x[..., None] > y[0]).sum(-1)
torch.linspace(0, 1, 8) * x, torch.arange(0, 0.8, 0.1) * x, torch.full((8,), 0.1) + x
torch.tensor([0.5] * 8) * x, x.new_ones(8) + x, torch.eye(8).to(x) @ x.T, k / 3, k * 0.1
x * int(i.sum()), x[: i.tolist()[0]], x[torch.nonzero(i)[:, 0]], x[i.unique()], x[i.bincount()]
""".strip().splitlines()


def call(source, x, y):
    i, k = torch.tensor([4, 0, 0, 2]), torch.arange(12).view(6, 2) % 8
    names = {"x": x * 0.75, "y": y * 0.75, "i": i, "k": k}
    return eval(source, {"torch": torch, "F": F, "math": math}, names)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", CALLS)
def test_torch_passes_and_a_wrong_value_fails(source, dtype):
    x, y = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    bounds = tree_leaves(derive(call, (source, x, y), {}).returned)
    for bound, output in zip(bounds, tree_leaves(call(source, x, y)), strict=True):
        assert not bound.outside(output).any()
        wrong = (
            ~output if output.dtype == torch.bool else bound.value * 1.5 + 2 * bound.value.sign()
        )
        shows = bound.outside(wrong)[bound.value.isfinite() & (bound.value != 0)]
        assert shows.float().mean() > 0.6
