"""Trials of Liger's kernels: for each, a torch reference, a call of the kernel, and an example.

Liger's autograd functions make their arguments contiguous. The launchers behind them take a row
stride, assume contiguous columns, and also return what the backward pass needs. Those that hold a
row in one block (the norms but group_norm, and the activations but dyt) raise RuntimeError for more
than 65,536 columns.
"""

import torch
import torch.nn.functional as F
from limits import FLOATS, HUGE_ROW_STRIDES

import kernelfuzz


def rms_norm_reference(x, weight, eps, offset, mode):
    scale = torch.rsqrt(x.float().square().mean(-1) + eps)
    y = (x * scale[:, None]).to(x.dtype if mode == "llama" else torch.float32)
    return (y if weight is None else y * (offset + weight.to(y.dtype))).to(x.dtype), scale


@kernelfuzz.target(rms_norm_reference, dtypes=FLOATS, layouts=HUGE_ROW_STRIDES)
def rms_norm(x, weight, eps, offset, mode):
    from liger_kernel.ops.rms_norm import rms_norm_forward

    y, _, scale, *_ = rms_norm_forward(x, weight, eps, offset, mode, None)
    return y, scale


def rms_norm_example():
    x, weight = torch.randn(4, 512).bfloat16(), torch.randn(512).bfloat16()
    modes = [(1e-6, 0.0, "llama"), (1e-6, 1.0, "gemma")]
    return [(x, one, *mode) for one in (weight, None) for mode in modes]


def fused_add_rms_norm_reference(x, residual, weight, eps, offset, mode):
    y, scale = rms_norm_reference(total := x + residual, weight, eps, offset, mode)
    return y, total, scale


@kernelfuzz.target(fused_add_rms_norm_reference, dtypes=FLOATS, layouts=HUGE_ROW_STRIDES)
def fused_add_rms_norm(x, residual, weight, eps, offset, mode):
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, residual, weight, eps, offset, mode)[:3]


def fused_add_rms_norm_example():
    tensors = [torch.randn(shape).bfloat16() for shape in [(4, 512), (4, 512), 512]]
    return [(*tensors, 1e-6, 0.0, "llama"), (*tensors, 1e-6, 1.0, "gemma")]


def layer_norm_reference(x, weight, bias, eps):
    variance, mean = torch.var_mean(x.float(), -1, correction=0)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps), mean, torch.rsqrt(variance + eps)


@kernelfuzz.target(layer_norm_reference, dtypes=FLOATS, layouts=HUGE_ROW_STRIDES)
def layer_norm(x, weight, bias, eps):
    from liger_kernel.ops.layer_norm import layer_norm_forward

    y, _, mean, scale, *_ = layer_norm_forward(x, weight, bias, eps)
    return y, mean, scale


def layer_norm_example():
    return torch.randn(4, 384).half(), torch.randn(384).half(), torch.randn(384).half(), 1e-5


def group_norm_reference(x, weight, bias, groups, eps):
    variance, mean = torch.var_mean(x.view(len(x), groups, -1), -1, correction=0)
    return F.group_norm(x, groups, weight, bias, eps), mean, torch.rsqrt(variance + eps)


# Unchecked here, though Liger's module asserts it: the groups divide the channels.
def group_norm(x, weight, bias, groups, eps):
    from liger_kernel.ops.group_norm import group_norm_forward

    y, _, mean, scale, _ = group_norm_forward(x.contiguous(), x.shape[1], groups, weight, bias, eps)
    return y, mean, scale


def group_norm_example():
    return torch.randn(2, 12, 50), torch.randn(12), torch.randn(12), 3, 1e-5


def dyt_reference(x, alpha, gamma, beta):
    y = gamma.float() * torch.tanh(alpha.float() * x.float())
    return (y if beta is None else y + beta).to(x.dtype)


# Unchecked: alpha has one element. On a GPU, each new width is autotuned over 18 configurations.
@kernelfuzz.target(dyt_reference, sizes={"N": (1, 100, 512, 4099)})
def dyt(x, alpha, gamma, beta):
    from liger_kernel.ops.dyt import LigerDyTFunction

    return LigerDyTFunction.apply(x, alpha, gamma, beta)


def dyt_example():
    x, alpha, gamma, beta = (torch.randn(shape).bfloat16() for shape in [(4, 512), 1, 512, 512])
    return [(x, alpha, gamma, beta), (x, alpha, gamma, None)]


def swiglu_reference(gate, up, factor):
    return F.silu(gate.float() * factor).to(up.dtype) * up


# Unchecked: both have the same shape.
@kernelfuzz.target(swiglu_reference, dtypes=FLOATS)
def swiglu(gate, up, factor):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up, factor)


def swiglu_example():
    return torch.randn(4, 688).bfloat16(), torch.randn(4, 688).bfloat16(), 0.7


def geglu_reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up


# Unchecked: both have the same shape.
@kernelfuzz.target(geglu_reference, dtypes=FLOATS)
def geglu(gate, up):
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply(gate, up)


def geglu_example():
    return torch.randn(4, 688).bfloat16(), torch.randn(4, 688).bfloat16()


def relu_squared_reference(x):
    return torch.relu(x).square()


@kernelfuzz.target(relu_squared_reference, dtypes=FLOATS, layouts=HUGE_ROW_STRIDES)
def relu_squared(x):
    from liger_kernel.ops.relu_squared import relu_squared_forward

    return relu_squared_forward(x)


def relu_squared_example():
    return (torch.randn(4, 512).bfloat16(),)


def softmax_reference(x):
    return torch.softmax(x, -1)


@kernelfuzz.target(softmax_reference, dtypes=FLOATS)
def softmax(x):
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply(x)


def softmax_example():
    return (torch.randn(4, 1000),)


def rope_reference(q, k, cos, sin):
    cos, sin = cos.repeat(1, 1, 2)[:, None], sin.repeat(1, 1, 2)[:, None]
    turned = (torch.cat([-high, low], -1) for low, high in (q.chunk(2, -1), k.chunk(2, -1)))
    return tuple(x * cos + y * sin for x, y in zip((q, k), turned, strict=True))


# It may overwrite q and k, hence the copies. It reads only one half of a table's row.
def rope(q, k, cos, sin):
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(q.clone(), k.clone(), cos, sin, None, 1, q.shape[-1])


def rope_example():
    angles = torch.arange(10.0).view(2, 5, 1) * 1e4 ** -(torch.arange(32) / 32)
    return torch.randn(2, 7, 5, 64), torch.randn(2, 3, 5, 64), angles.cos(), angles.sin()


def cross_entropy_reference(logits, labels, weight, z_scale, smoothing, reduction, cap, more):
    x, live = logits.float() if cap is None else cap * (logits.float() / cap).tanh(), labels != -100
    z, best = z_scale * x.logsumexp(-1).square() * live, x.argmax(-1).where(live, -1)
    z, right = (y if reduction == "none" else y.sum() / live.sum() for y in (z, best == labels))
    loss = F.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=smoothing) + z
    return loss.to(logits.dtype), *([z.to(logits.dtype), right.float(), best] if more else [])


# It takes any row stride. It asserts that each label is a column or -100, which is ignored.
@kernelfuzz.target(cross_entropy_reference, dtypes=FLOATS)
def cross_entropy(logits, labels, weight, z_scale, smoothing, reduction, cap, more):
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    options = weight, -100, z_scale, smoothing, reduction, cap, more, more, more
    return cross_entropy_forward(logits, labels, *options)[: 4 if more else 1]


def cross_entropy_example():
    both = torch.randn(6, 1000).bfloat16(), torch.tensor([3, 999, -100, 0, 512, 3])
    options = [(0.01, 0.1, "mean", 30.0, True), (0.01, 0.1, "none", None, False)]
    calls = [(*both, weight, *some) for weight in (torch.rand(1000), None) for some in options]
    return [*calls, (*both, None, 0.0, 0.0, "none", None, True)]


def kl_div_reference(log_p, q, is_log, reduction):
    loss = q.exp() * (q - log_p) if is_log else q * (q.clamp(min=1e-10).log() - log_p)
    return loss if reduction == "none" else loss.sum() / len(loss)


# Unchecked: both have the same shape. The result is float32, whatever they are.
@kernelfuzz.target(kl_div_reference, layouts=HUGE_ROW_STRIDES)
def kl_div(log_p, q, is_log, reduction):
    from liger_kernel.ops.kl_div import kldiv_forward_triton

    return kldiv_forward_triton(log_p, q, is_log, reduction, 1e-10)


def kl_div_example():
    log_p, q = torch.randn(4, 1000).log_softmax(-1), torch.randn(4, 1000).softmax(-1)
    return [(log_p, q, False, "batchmean"), (log_p, q, True, "none")]
