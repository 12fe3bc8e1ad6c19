"""Trials of vLLM's kernels: for each, a torch reference, a call of the kernel, and an example."""

import torch
import torch.nn.functional as F
from limits import ANY_STRIDES, CONTIGUOUS, FLOATS, HUGE_ROW_STRIDES, ONE_BLOCK, contiguous

import kernelfuzz


# FlashAttention 2 marks a side without keys by an lse of +inf.
def merge_attn_states_reference(out, a, b, out_lse, a_lse, b_lse, merged, scale):
    lse = torch.stack([x.masked_fill(x == torch.inf, -torch.inf) for x in (a_lse, b_lse)])
    shares, both = lse.softmax(0).nan_to_num(0).mT[..., None], torch.arange(len(out)) < merged
    y = (a * shares[0] + b * shares[1]).where(both.to(a.device)[:, None, None], b)
    out[:] = y if scale is None else (y / scale).clamp(-448, 448)
    if out_lse is not None:
        out_lse[:] = lse.logsumexp(0).where(both.to(a.device), b_lse)


# Unchecked: each head is contiguous, the token stride is the heads times the head stride, and b has
# the strides of a. Offsets are 32 bits wide. The three lse tensors may have any strides.
@kernelfuzz.target(merge_attn_states_reference, layouts=ANY_STRIDES, accepts=contiguous(0, 1, 2))
def merge_attn_states(out, a, b, out_lse, a_lse, b_lse, merged, scale):
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    merge_attn_states(out, a, a_lse, b, b_lse, out_lse, merged, scale)


def merge_attn_states_example():
    heads = torch.randn(3, 5, 3, 96).bfloat16()
    out_lse, *lse = torch.randn(3, 3, 5).masked_fill(torch.rand(3, 3, 5) < 0.2, torch.inf)
    options = [(out_lse, 2, torch.tensor([0.01])), (out_lse, 999, None), (None, 2, None)]
    return [(*heads, one, *lse, *rest) for one, *rest in options]


def token_logprobs_reference(logits, ids):
    return logits.float().log_softmax(-1).gather(-1, ids)


# Unchecked: the columns of both are contiguous, and each id is a column.
@kernelfuzz.target(token_logprobs_reference, dtypes=FLOATS, layouts=HUGE_ROW_STRIDES)
def token_logprobs(logits, ids):
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    return compute_token_logprobs(logits, ids)


def token_logprobs_example():
    return 3 * torch.randn(4, 2500).bfloat16(), torch.randint(2500, (4, 6))


def min_p_reference(logits, requests, share):
    cutoff = logits.amax(-1, keepdim=True) + share[requests, None].log()
    logits.masked_fill_(logits < cutoff, -torch.inf)


# Unchecked: the columns and both vectors are contiguous, and each request is an index into `share`.
@kernelfuzz.target(min_p_reference, layouts=HUGE_ROW_STRIDES)
def min_p(logits, requests, share):
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p

    apply_min_p(logits, requests, share)


def min_p_example():
    shares = torch.tensor([0.1, 0.02, 0.3, 0.0, 1.0, 0.05, 0.2])
    return 3 * torch.randn(4, 2500), torch.tensor([6, 0, 0, 3]).int(), shares


def per_token_quant_int8_reference(x):
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return (x.float() * (127 / largest)).round().to(torch.int8), largest / 127


# The kernel rounds ties away from zero, and torch to even. Unchecked: a row fits one block (2**20
# columns), and offsets fit 32 bits.
@kernelfuzz.target(
    per_token_quant_int8_reference, dtypes=FLOATS, layouts=ANY_STRIDES, sizes={"N": ONE_BLOCK}
)
def per_token_quant_int8(x):
    from vllm.model_executor.layers.quantization.utils import int8_utils

    return int8_utils.per_token_quant_int8(x)


def per_token_quant_int8_example():
    return (torch.randn(4, 512).bfloat16(),)


def scaled_mm_reference(a, b, a_scale, b_scale, bias, sums, zeros):
    offset = 0 if sums is None else sums * (1 if zeros is None else zeros[:, None])
    y = a_scale * (a.float() @ b.float() - offset) * b_scale.T
    return (y if bias is None else y + bias).bfloat16()


# It asserts that no size is 0, and that each matrix has a stride of 1. Unchecked: the other
# arguments are contiguous.
@kernelfuzz.target(scaled_mm_reference, accepts=contiguous(2, 3, 4, 5, 6))
def scaled_mm(a, b, a_scale, b_scale, bias, sums, zeros):
    from vllm.model_executor.layers.quantization.compressed_tensors import triton_scaled_mm

    launch = triton_scaled_mm.triton_scaled_mm
    return launch(a, b, a_scale, b_scale, torch.bfloat16, bias, azp_adj=sums, azp=zeros)


def scaled_mm_example():
    a, b, sums, zeros = (torch.randint(-999, 999, s) for s in [(5, 320), (320, 96), (96,), (5,)])
    usual = a.char(), b.char(), torch.rand(5, 1) / 127, torch.rand(96, 1) / 127
    more = [(torch.randn(96), sums.int(), zeros.int()), (None, sums.int(), None), [None] * 3]
    return [(*usual, *some) for some in more]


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


def rms_norm_gated_reference(x, weight, bias, eps, gate, groups, norm_first, rms):
    gate = 1 if gate is None else F.silu(gate.float())
    parts = (x.float() * (1 if norm_first else gate)).unflatten(-1, (groups, -1))
    parts, mean = (parts, None) if rms else (parts - parts.mean(-1, True), parts.mean(-1).T.ravel())
    scale = torch.rsqrt(parts.square().mean(-1) + eps)
    y = (parts * scale[..., None]).flatten(1) * weight + (0 if bias is None else bias)
    return (y * (gate if norm_first else 1)).to(x.dtype), mean, scale.T.ravel()


# It asserts contiguous columns, and raises RuntimeError for a group of more than 64 KiB. Offsets
# are 64 bits wide.
@kernelfuzz.target(rms_norm_gated_reference, dtypes=FLOATS)
def rms_norm_gated(x, weight, bias, eps, gate, groups, norm_first, rms):
    from vllm.model_executor.layers.mamba.ops.layernorm_gated import _layer_norm_fwd

    return _layer_norm_fwd(x, weight, bias, eps, gate, None, x.shape[1] // groups, norm_first, rms)


def rms_norm_gated_example():
    x, gate, weight, bias = (torch.randn(s).bfloat16() for s in [(4, 384), (4, 384), 384, 384])
    options = [(bias, 1e-5, gate, 3), (None, 1e-5, gate, 1), (None, 1e-5, None, 3)]
    return [(x, weight, *some, False, True) for some in options]


def packed_qk_rope_reference(qkv, table):
    even, odd = qkv[:, :2].float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None, None].unbind(-1)
    qkv[:, :2] = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


# It asserts that both are contiguous, that qkv's second axis has 3 entries, and that the table is
# float32. Unchecked: offsets fit 32 bits.
@kernelfuzz.target(packed_qk_rope_reference, dtypes=FLOATS, layouts=ANY_STRIDES)
def packed_qk_rope(qkv, table):
    from vllm.model_executor.layers.rotary_embedding.packed_qk_rope import packed_qk_rope_

    packed_qk_rope_(qkv, torch.view_as_complex(table))


def packed_qk_rope_example():
    angles = torch.arange(7.0)[:, None] * 1e4 ** -(torch.arange(36) / 36)
    return torch.randn(7, 3, 4, 72).bfloat16(), torch.stack([angles.cos(), angles.sin()], -1)


def moe_mul_sum_reference(outputs, weights, ids, local_ids):
    weights = weights if ids is None else weights * ((ids >= 0) & (local_ids[ids] >= 0))
    return (outputs.float() * weights.float()[..., None]).sum(1).to(outputs.dtype)


# It asserts that all are contiguous, and leaves a token with no expert unwritten. The loop over a
# token's experts is unrolled, so they are few.
@kernelfuzz.target(moe_mul_sum_reference, dtypes=FLOATS, sizes={"N": range(1, 17)})
def moe_mul_sum(outputs, weights, ids, local_ids):
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    return moe_fused_mul_sum(
        outputs, weights, outputs.new_zeros(outputs.shape[::2]), ids, local_ids
    )


def moe_mul_sum_example():
    both = torch.randn(5, 4, 640).bfloat16(), torch.randn(5, 4).softmax(-1)
    ids, local_ids = torch.randperm(20).view(5, 4) % 8 - 1, torch.tensor([-1, 0, 1, -1, 0, -1, 1])
    return [(*both, ids.int(), local_ids.int()), (*both, None, None)]
