"""Trials of vLLM's kernels: for each, a torch reference, a call of the kernel, and an example."""

import torch
import torch.nn.functional as F
from limits import ANY_STRIDES, CONTIGUOUS, HUGE_BATCH, HUGE_STRIDE, ONE_BLOCK, ROW_STRIDES

import kernelfuzz


# FlashAttention 2 marks a side without keys by an lse of +inf.
def merge_attn_states_reference(out, out_lse, a, a_lse, b, b_lse):
    lse = torch.stack([x.masked_fill(x == torch.inf, -torch.inf) for x in (a_lse, b_lse)])
    shares = lse.softmax(0).nan_to_num(0).mT[..., None]
    out[:], out_lse[:] = a * shares[0] + b * shares[1], lse.logsumexp(0)


# Unchecked: each head is contiguous, the token stride is the heads times the head stride, and b has
# the strides of a. Offsets are 32 bits wide. The three lse tensors may have any strides.
@kernelfuzz.target(merge_attn_states_reference, layouts=CONTIGUOUS, sizes={"K": ONE_BLOCK})
def merge_attn_states(out, out_lse, a, a_lse, b, b_lse):
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    merge_attn_states(out, a, a_lse, b, b_lse, out_lse)


def merge_attn_states_example():
    return [x for _ in range(3) for x in (torch.randn(5, 3, 96).bfloat16(), torch.randn(3, 5))]


def token_logprobs_reference(logits, ids):
    return logits.float().log_softmax(-1).gather(-1, ids)


# Unchecked: the columns of both are contiguous, and each id is a column.
@kernelfuzz.target(token_logprobs_reference, layouts=(*ROW_STRIDES, HUGE_BATCH, HUGE_STRIDE))
def token_logprobs(logits, ids):
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    return compute_token_logprobs(logits, ids)


def token_logprobs_example():
    return 3 * torch.randn(4, 2500).bfloat16(), torch.randint(2500, (4, 6))


def min_p_reference(logits, requests, share):
    cutoff = logits.amax(-1, keepdim=True) + share[requests, None].log()
    logits.masked_fill_(logits < cutoff, -torch.inf)


# Unchecked: the columns and both vectors are contiguous, and each request is an index into `share`.
@kernelfuzz.target(min_p_reference, layouts=(*ROW_STRIDES, HUGE_BATCH, HUGE_STRIDE))
def min_p(logits, requests, share):
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p

    apply_min_p(logits, requests, share)


def min_p_example():
    return 3 * torch.randn(4, 2500), torch.tensor([6, 0, 0, 3]).int(), torch.rand(7) / 5


def per_token_quant_int8_reference(x):
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return (x.float() * (127 / largest)).round().to(torch.int8), largest / 127


# The kernel rounds ties away from zero, and torch to even. Unchecked: a row fits one block (2**20
# columns), and offsets fit 32 bits.
@kernelfuzz.target(per_token_quant_int8_reference, layouts=ANY_STRIDES, sizes={"N": ONE_BLOCK})
def per_token_quant_int8(x):
    from vllm.model_executor.layers.quantization.utils import int8_utils

    return int8_utils.per_token_quant_int8(x)


def per_token_quant_int8_example():
    return (torch.randn(4, 512).bfloat16(),)


def scaled_mm_reference(a, b, a_scale, b_scale, bias):
    return (a_scale * (a.float() @ b.float()) * b_scale.T + bias).to(bias.dtype)


# It asserts that no size is 0, and that each matrix has a stride of 1. Unchecked: the scales and
# the bias are contiguous.
@kernelfuzz.target(
    scaled_mm_reference, accepts=lambda a, b, *rest: all(x.is_contiguous() for x in rest)
)
def scaled_mm(a, b, a_scale, b_scale, bias):
    from vllm.model_executor.layers.quantization.compressed_tensors import triton_scaled_mm

    return triton_scaled_mm.triton_scaled_mm(a, b, a_scale, b_scale, bias.dtype, bias)


def scaled_mm_example():
    a, b = (torch.randint(-127, 128, shape).char() for shape in [(5, 320), (320, 96)])
    return a, b, torch.rand(5, 1) / 127, torch.rand(96, 1) / 127, torch.randn(96).bfloat16()


def awq_dequantize_reference(weights, scales, zeros):
    shifts, group = 4 * weights.new_tensor([0, 4, 1, 5, 2, 6, 3, 7]), len(weights) // len(scales)
    codes, zeros = ((x[..., None] >> shifts & 15).flatten(1) for x in (weights, zeros))
    return (codes - zeros.repeat_interleave(group, 0)) * scales.repeat_interleave(group, 0)


# It asserts that a group has 32, 64, 128 or all rows. Unchecked: all three are contiguous.
@kernelfuzz.target(awq_dequantize_reference, layouts=CONTIGUOUS)
def awq_dequantize(weights, scales, zeros):
    from vllm.model_executor.layers.quantization.awq_triton import awq_dequantize_triton

    return awq_dequantize_triton(weights, scales, zeros)


def awq_dequantize_example():
    weights, zeros = (torch.randint(-(2**31), 2**31, (rows, 12)).int() for rows in (128, 2))
    return weights, torch.rand(2, 96).half(), zeros


def rms_norm_gated_reference(x, gate, weight, eps):
    gated = x.float() * F.silu(gate.float())
    return (gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


# It raises RuntimeError for a row of more than 64 KiB. Offsets are 64 bits wide.
def rms_norm_gated(x, gate, weight, eps):
    from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

    return rms_norm_gated(x, weight, None, gate, eps, norm_before_gate=False)


def rms_norm_gated_example():
    x, gate = torch.randn(4, 384).bfloat16(), torch.randn(4, 384).bfloat16()
    return x, gate, torch.randn(384).bfloat16(), 1e-5


def packed_qk_rope_reference(qkv, table):
    even, odd = qkv[:, :2].float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None, None].unbind(-1)
    qkv[:, :2] = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


# It asserts that both are contiguous, that qkv's second axis has 3 entries, and that the table is
# float32. Unchecked: offsets fit 32 bits.
@kernelfuzz.target(packed_qk_rope_reference, layouts=ANY_STRIDES)
def packed_qk_rope(qkv, table):
    from vllm.model_executor.layers.rotary_embedding.packed_qk_rope import packed_qk_rope_

    packed_qk_rope_(qkv, torch.view_as_complex(table))


def packed_qk_rope_example():
    angles = torch.arange(7.0)[:, None] * 1e4 ** -(torch.arange(36) / 36)
    return torch.randn(7, 3, 4, 72).bfloat16(), torch.stack([angles.cos(), angles.sin()], -1)


def moe_mul_sum_reference(outputs, weights):
    return (outputs.float() * weights.float()[..., None]).sum(1).to(outputs.dtype)


# It asserts that both are contiguous. The loop over a token's experts is unrolled, so they are few.
@kernelfuzz.target(moe_mul_sum_reference, sizes={"N": range(1, 17)})
def moe_mul_sum(outputs, weights):
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    return moe_fused_mul_sum(outputs, weights)


def moe_mul_sum_example():
    return torch.randn(5, 4, 640).bfloat16(), torch.randn(5, 4).softmax(-1)
