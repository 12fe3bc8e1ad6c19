"""Trials of SGLang's kernels: for each, a torch reference, a call of the kernel, and an example.

Unless a comment says otherwise, they compute offsets in 32 bits, and do not check that these fit.
"""

import torch
import torch.nn.functional as F
from limits import (
    ANY_STRIDES,
    CONTIGUOUS,
    FLOATS,
    HALVES,
    HUGE_BATCH,
    ONE_BLOCK,
    POWERS_OF_TWO,
    ROW_STRIDES,
)

import kernelfuzz


def softcap_reference(logits, cap, out):
    (logits if out is None else out)[:] = logits if cap is None else cap * torch.tanh(logits / cap)


# It asserts that the columns are contiguous. Offsets are 64 bits wide. Unchecked: cap is not 0.
def softcap(logits, cap, out):
    from sglang.kernels.ops.activation.softcap import _softcap_logits

    _softcap_logits(logits, cap, out)


def softcap_example():
    logits, out = 20 * torch.randn(2, 4, 1500)
    return [(logits, 30.0, out), (logits, 30.0, None), (logits, None, out)]


def gelu_and_mul_reference(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


# Unchecked: x is contiguous, its width is even, and half a row fits one block (2**20 columns).
@kernelfuzz.target(
    gelu_and_mul_reference, dtypes=FLOATS, layouts=CONTIGUOUS, sizes={"N": ONE_BLOCK}
)
def gelu_and_mul(x):
    from sglang.kernels.ops.activation.gelu_and_mul_triton import gelu_and_mul_triton

    return gelu_and_mul_triton(x)[0]


def gelu_and_mul_example():
    return (torch.randn(4, 768).bfloat16(),)


def swiglu_oai_reference(x, alpha, beta, limit):
    gate, up = x.float().chunk(2, -1)
    gate, up = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
    return (gate * torch.sigmoid(alpha * gate) * (up + beta)).to(x.dtype)


# It takes any strides. Unchecked: the width is even.
@kernelfuzz.target(swiglu_oai_reference, dtypes=FLOATS, layouts=ANY_STRIDES)
def swiglu_oai(x, alpha, beta, limit):
    from sglang.kernels.ops.activation.minimax_m3_swiglu import swiglu_oai_split

    return swiglu_oai_split(x, alpha, beta, limit)


def swiglu_oai_example():
    x = 4 * torch.randn(4, 768).bfloat16()
    return [(x, 1.702, 1.0, 7.0), (x, 1.702, 1.0, None)]


def rms_norm_reference(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


# Offsets are 64 bits wide. Unchecked: both are contiguous, and a row fits one block.
@kernelfuzz.target(
    rms_norm_reference, dtypes=FLOATS, layouts=(*CONTIGUOUS, HUGE_BATCH), sizes={"N": ONE_BLOCK}
)
def rms_norm(x, weight, eps):
    from sglang.kernels.ops.layernorm.fused_rmsnorm import fused_rmsnorm

    return fused_rmsnorm(x, weight, eps)


def rms_norm_example():
    return torch.randn(4, 640).half(), torch.randn(640).half(), 1e-5


def gemma_add_rms_norm_reference(x, residual, weight, eps):
    total = x.float() + residual.float()
    return rms_norm_reference(total, 1 + weight.float(), eps).to(x.dtype), total.to(x.dtype)


# x and the residual take any strides. Unchecked: the weight is contiguous, a row fits one block.
@kernelfuzz.target(
    gemma_add_rms_norm_reference, dtypes=FLOATS, layouts=ANY_STRIDES, sizes={"N": ONE_BLOCK}
)
def gemma_add_rms_norm(x, residual, weight, eps):
    from sglang.kernels.ops.layernorm.minimax_m3_rmsnorm import gemma_fused_add_rmsnorm

    return gemma_fused_add_rmsnorm(x, residual, weight, eps)


def gemma_add_rms_norm_example():
    x, residual = torch.randn(4, 640).bfloat16(), torch.randn(4, 640).bfloat16()
    return x, residual, torch.randn(640).bfloat16(), 1e-6


# FlashAttention 2 marks a side without keys by an lse of +inf.
def merge_state_reference(a, a_lse, b, b_lse):
    lse = torch.stack([x.masked_fill(x == torch.inf, -torch.inf) for x in (a_lse, b_lse)])
    shares = lse.softmax(0)[..., None]
    return (a * shares[0] + b * shares[1]).to(a.dtype), lse.logsumexp(0)


# Unchecked: all four are contiguous, and for each head at least one side has keys.
@kernelfuzz.target(merge_state_reference, dtypes=FLOATS, layouts=CONTIGUOUS, sizes={"K": ONE_BLOCK})
def merge_state(a, a_lse, b, b_lse):
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    return merge_state_triton(a, a_lse, b, b_lse)


def merge_state_example():
    (a, b), (a_lse, b_lse) = torch.randn(2, 5, 3, 96).half(), torch.randn(2, 5, 3)
    a_lse[0, 0] = b_lse[1, 2] = torch.inf
    return a, a_lse, b, b_lse


def act_quant_reference(x, scale_format):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    scales = scales if scale_format is None else scales.log2().ceil().exp2()
    return (groups / scales[..., None]).clamp(-448, 448).flatten(-2).to(torch.float8_e4m3fn), scales


# It asserts that x is contiguous, and that its width is a multiple of 128.
@kernelfuzz.target(act_quant_reference, dtypes=FLOATS, layouts=ANY_STRIDES)
def act_quant(x, scale_format):
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    return act_quant(x, 128, scale_format)


def act_quant_example():
    x = torch.randn(5, 384).bfloat16()
    return [(x, None), (x, "ue8m0")]


def fp8_quantize_reference(x, inverse_scale):
    return (x.float() * inverse_scale).clamp(-448, 448).to(torch.float8_e4m3fn)


# It asserts bf16 or fp16, and contiguous columns. Unchecked: the width is a power of two, and the
# GPU is Hopper or later, as the programmatic dependent launch needs.
@kernelfuzz.target(
    fp8_quantize_reference, dtypes=HALVES, layouts=ANY_STRIDES, sizes={"N": POWERS_OF_TWO}
)
def fp8_quantize(x, inverse_scale):
    from sglang.kernels.ops.quantization.fp8_quantize import fp8_quantize

    return fp8_quantize(x, inverse_scale, enable_pdl=True)


def fp8_quantize_example():
    return torch.randn(6, 128).bfloat16(), 50.0


def reshape_and_cache_reference(key, value, key_cache, value_cache, slots, k_scale, v_scale):
    live, page = slots >= 0, key_cache.shape[1]
    if k_scale is not None:
        key, value = (key / k_scale).to(key.dtype), (value / v_scale).to(value.dtype)
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // page, slots[live] % page] = new[live]


# A negative slot is padding. Unchecked: the other slots are distinct and within the cache, `slots`
# and each token's heads are contiguous, and so is each head of a cache.
@kernelfuzz.target(reshape_and_cache_reference, layouts=(*ROW_STRIDES, "inner_padded"))
def reshape_and_cache(key, value, key_cache, value_cache, slots, k_scale, v_scale):
    from sglang.kernels.ops.kvcache.cache_ops import launch_reshape_and_cache_flash as launch

    key, value = (x if x[0].is_contiguous() else x.contiguous() for x in (key, value))
    launch(key, value, key_cache, value_cache, slots, None, k_scale, v_scale)


def reshape_and_cache_example():
    new, caches = torch.randn(2, 5, 3, 64).bfloat16(), torch.randn(2, 7, 16, 3, 64).bfloat16()
    usual = *new, *caches, torch.tensor([17, 111, -1, 0, 48])
    return [(*usual, *torch.rand(2, 1)), (*usual, None, None)]


def token_bitmask_reference(logits, bitmask):
    allowed = (bitmask[..., None] >> torch.arange(32, device=logits.device) & 1).flatten(1)
    logits.masked_fill_(allowed[:, : logits.shape[1]] == 0, -torch.inf)


# Unchecked: both are contiguous, as their widths are taken for their row strides.
@kernelfuzz.target(token_bitmask_reference, layouts=CONTIGUOUS)
def token_bitmask(logits, bitmask):
    from sglang.kernels.ops.grammar.bitmask_ops import apply_token_bitmask_inplace_triton

    apply_token_bitmask_inplace_triton(logits, bitmask)


def token_bitmask_example():
    return torch.randn(3, 4800), torch.randint(-(2**31), 2**31, (3, 150)).int()
