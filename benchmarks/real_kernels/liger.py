"""Trials of Liger's kernels: for each, a torch reference, a call of the kernel, and an example.

Liger's functions make their arguments contiguous, unless a comment says otherwise. Those that hold
a row in one block (the norms but group_norm, and the activations but dyt) raise RuntimeError for
more than 65,536 columns.
"""

import torch
import torch.nn.functional as F

import kernelfuzz


def rms_norm_reference(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_norm(x, weight, eps):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps)


def rms_norm_example():
    return torch.randn(4, 512).bfloat16(), torch.randn(512).bfloat16(), 1e-6


def fused_add_rms_norm_reference(x, residual, weight, eps):
    total = x + residual
    return rms_norm_reference(total, weight, eps), total


def fused_add_rms_norm(x, residual, weight, eps):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps)


def fused_add_rms_norm_example():
    x, residual = torch.randn(4, 512).bfloat16(), torch.randn(4, 512).bfloat16()
    return x, residual, torch.randn(512).bfloat16(), 1e-6


def layer_norm_reference(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def layer_norm(x, weight, bias, eps):
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, eps)


def layer_norm_example():
    return torch.randn(4, 384).half(), torch.randn(384).half(), torch.randn(384).half(), 1e-5


def group_norm_reference(x, weight, bias, groups, eps):
    return F.group_norm(x, groups, weight, bias, eps)


# Unchecked here, though Liger's module asserts it: the groups divide the channels.
def group_norm(x, weight, bias, groups, eps):
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, eps)


def group_norm_example():
    return torch.randn(2, 12, 50), torch.randn(12), torch.randn(12), 3, 1e-5


def dyt_reference(x, alpha, gamma, beta):
    return (gamma.float() * torch.tanh(alpha.float() * x.float()) + beta.float()).to(x.dtype)


# Unchecked: alpha has one element. On a GPU, each new width is autotuned over 18 configurations.
@kernelfuzz.target(dyt_reference, sizes={"N": (1, 100, 512, 4099)})
def dyt(x, alpha, gamma, beta):
    from liger_kernel.ops.dyt import LigerDyTFunction

    return LigerDyTFunction.apply(x, alpha, gamma, beta)


def dyt_example():
    gamma, beta = torch.randn(512).bfloat16(), torch.randn(512).bfloat16()
    return torch.randn(4, 512).bfloat16(), torch.tensor([0.5]).bfloat16(), gamma, beta


def swiglu_reference(gate, up):
    return F.silu(gate) * up


# Unchecked: both have the same shape.
def swiglu(gate, up):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def swiglu_example():
    return torch.randn(4, 688).bfloat16(), torch.randn(4, 688).bfloat16()


def geglu_reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up


# Unchecked: both have the same shape.
def geglu(gate, up):
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply(gate, up)


def geglu_example():
    return torch.randn(4, 688).bfloat16(), torch.randn(4, 688).bfloat16()


def relu_squared_reference(x):
    return torch.relu(x).square()


def relu_squared(x):
    from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction

    return LigerReLUSquaredFunction.apply(x)


def relu_squared_example():
    return (torch.randn(4, 512).bfloat16(),)


def softmax_reference(x):
    return torch.softmax(x, -1)


def softmax(x):
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply(x)


def softmax_example():
    return (torch.randn(4, 1000),)


def rope_reference(q, k, cos, sin):
    cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
    turned = (torch.cat([-high, low], -1) for low, high in (q.chunk(2, -1), k.chunk(2, -1)))
    return tuple(x * cos + y * sin for x, y in zip((q, k), turned, strict=True))


# It may overwrite q and k, hence the copies. Unchecked: the head size is even, and both halves of
# a table's row are the same, as only the first is read. So the example holds one half.
def rope(q, k, cos, sin):
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(q.clone(), k.clone(), cos.repeat(1, 2), sin.repeat(1, 2))


def rope_example():
    angles = torch.arange(5.0)[:, None] * 1e4 ** -(torch.arange(32) / 32)
    return torch.randn(2, 7, 5, 64), torch.randn(2, 3, 5, 64), angles.cos(), angles.sin()


def cross_entropy_reference(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none").to(logits.dtype)


# It takes any row stride. It asserts that each label is a column or -100, which is ignored.
def cross_entropy(logits, labels):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    return LigerCrossEntropyFunction.apply(logits, labels, None, -100, 0.0, 0.0, "none")[0]


def cross_entropy_example():
    return torch.randn(6, 1000).bfloat16(), torch.randint(1000, (6,))


def kl_div_reference(log_p, log_q):
    return F.kl_div(log_p, log_q, reduction="batchmean", log_target=True)


# Unchecked: both have the same shape. The result is float32, whatever they are.
def kl_div(log_p, log_q):
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    return LigerKLDivLossFunction.apply(log_p, log_q, "batchmean", True)


def kl_div_example():
    return torch.randn(4, 1000).log_softmax(-1), torch.randn(4, 1000).log_softmax(-1)
