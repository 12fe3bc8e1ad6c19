"""The sparse-attention indexer's logits over contiguous keys.

A program holds one tile of keys and streams queries past it: that moves fewer bytes than the
reverse, and a format that needs widening is widened once.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _mqa, _narrow, _runtime

__all__ = ["mqa_logits"]

_QUERIES, _KEYS = 64, 2048 if _runtime.INTERPRETED else 128  # for each program


@triton.jit(
    do_not_specialize=[
        *("scale_ptr", "ks_ptr", "ke_ptr", "q_exponents_ptr", "kv_exponents_ptr"),
        *("batch", "width"),
    ]
)
def _logits_kernel(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    ke_ptr: tl.tensor,
    q_exponents_ptr: tl.tensor,
    kv_exponents_ptr: tl.tensor,
    batch: tl.int32,
    width: tl.int32,
    stride_qm: tl.tensor,
    stride_qh: tl.tensor,
    stride_qd: tl.tensor,
    stride_kn: tl.tensor,
    stride_kd: tl.tensor,
    stride_wm: tl.tensor,
    stride_wh: tl.tensor,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = HEAD_SIZE // 32
    tiles = tl.cdiv(width, BLOCK_N)
    start = tl.program_id(0) % tiles * BLOCK_N
    offs_m = tl.program_id(0) // tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    ks, ke = (
        tl.load(ks_ptr + offs_m, offs_m < batch, 0),
        tl.load(ke_ptr + offs_m, offs_m < batch, 0),
    )
    overlaps = tl.maximum(ks, start) < tl.minimum(ke, start + BLOCK_N)
    first, last = tl.min(tl.where(overlaps, offs_m, batch)), tl.max(tl.where(overlaps, offs_m, -1))
    if first <= last:
        offs_n, offs_h = start + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_H).to(tl.int64)
        wide_n = offs_n.to(tl.int64)[:, None]
        keys = _mqa.load_vectors(
            kv_ptr + wide_n * stride_kn,
            stride_kd,
            kv_exponents_ptr + wide_n * GROUPS,
            wide_n < width,
            FORMAT,
            HEAD_SIZE,
            BLOCK_D,
        )
        scales = tl.load(scale_ptr + offs_n, offs_n < width, 0.0)
        for number in tl.range(first, last + 1, num_stages=3):
            row = tl.cast(number, tl.int64)
            q = _mqa.load_vectors(
                q_ptr + row * stride_qm + offs_h[:, None] * stride_qh,
                stride_qd,
                q_exponents_ptr + (row * HEADS + offs_h[:, None]) * GROUPS,
                offs_h[:, None] < HEADS,
                FORMAT,
                HEAD_SIZE,
                BLOCK_D,
            )
            weights = tl.load(
                weights_ptr + row * stride_wm + offs_h * stride_wh, offs_h < HEADS, 0.0
            )
            stop = tl.minimum(tl.load(ke_ptr + row), width)
            inside = (offs_n >= tl.load(ks_ptr + row)) & (offs_n < stop)
            tl.store(out_ptr + row * width + offs_n, _mqa.score(keys, scales, q, weights), inside)


def mqa_logits(
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_scale: torch.Tensor,
    weights: torch.Tensor,
    ks: torch.Tensor,
    ke: torch.Tensor,
    *,
    clean_logits: bool = False,
    q_exponents: torch.Tensor | None = None,
    kv_exponents: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[m, n] = Σ_h weights[m, h] · relu(q[m, h] · kv[n]) · kv_scale[n], for ks[m] ≤ n < ke[m].

    Returns [M, N] float32. Outside the windows it is -inf with `clean_logits`, else unwritten.
    FP8 dots run on FP8 tensor cores where there are some, with their precision.

    Args:
        q: [M, H, D] float8_e4m3fn or float8_e4m3fnuz; or MXFP4 as [M, H, D/2] uint8.
        kv: [N, D] or [N, D/2], of the same dtype.
        kv_scale: [N] float32.
        weights: [M, H] float32.
        ks, ke: [M] int32.
        q_exponents, kv_exponents: For MXFP4, its e8m0 scales: [M, H, D/32] and [N, D/32] uint8.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None), (*_narrow.FP8, torch.uint8), device)
    rows, heads, head_bytes = q.shape
    _runtime.require("kv", kv, (None, head_bytes), [q.dtype], device)
    _runtime.require("kv_scale", kv_scale, (len(kv),), [torch.float32], device)
    _runtime.require("weights", weights, (rows, heads), [torch.float32], device)
    ks, ke = _runtime.require_windows(ks, ke, rows, device)
    name = _narrow.format_of(q.dtype, device)
    operands = _narrow.passed(q, name), _narrow.passed(kv, name)
    if q.dtype == torch.uint8:
        if q_exponents is None or kv_exponents is None or head_bytes % 16:
            raise ValueError("MXFP4 needs q_exponents, kv_exponents and whole groups of 32")
        groups = head_bytes // 16
        _runtime.require("q_exponents", q_exponents, (rows, heads, groups), [torch.uint8], device)
        _runtime.require("kv_exponents", kv_exponents, (len(kv), groups), [torch.uint8], device)
        exponents = (q_exponents.contiguous(), kv_exponents.contiguous())
    elif q_exponents is not None or kv_exponents is not None:
        raise ValueError(f"q_exponents and kv_exponents are for MXFP4, but q is {q.dtype}")
    else:
        exponents = operands  # not read
    tiling = _mqa.head_tiling(heads, head_bytes * (2 if q.dtype == torch.uint8 else 1))

    out = torch.empty(rows, len(kv), dtype=torch.float32, device=device)
    if clean_logits:
        out.fill_(-torch.inf)
    if out.numel():
        programs = _runtime.cdiv(rows, _QUERIES) * _runtime.cdiv(len(kv), _KEYS)
        with _runtime.launching_on(device):
            _logits_kernel[(programs,)](
                *(
                    out,
                    *operands,
                    kv_scale.contiguous(),
                    weights,
                    ks,
                    ke,
                    *exponents,
                    rows,
                    len(kv),
                ),
                *(*q.stride(), *kv.stride(), *weights.stride()),
                FORMAT=name,
                BLOCK_M=_QUERIES,
                BLOCK_N=_KEYS,
                **tiling,
            )
    return out
