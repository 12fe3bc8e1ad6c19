"""The sparse-attention indexer's logits over contiguous keys."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _mqa, _runtime

__all__ = ["mqa_logits"]

_SPAN = 2048  # keys per program: enough to pay for loading the query


@triton.jit(
    do_not_specialize=[
        *("scale_ptr", "weights_ptr", "ks_ptr", "ke_ptr", "q_exponents_ptr", "kv_exponents_ptr"),
        *("heads", "width", "span", "stride_wm", "stride_wh"),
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
    heads: tl.int32,
    width: tl.int32,
    span: tl.int32,
    stride_qm: tl.tensor,
    stride_qh: tl.tensor,
    stride_qd: tl.tensor,
    stride_kn: tl.tensor,
    stride_kd: tl.tensor,
    stride_wm: tl.int64,
    stride_wh: tl.int64,
    FORMAT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    spans = tl.cdiv(width, span)
    row, span_start = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * span
    first = tl.maximum(tl.load(ks_ptr + row), span_start)
    stop = tl.minimum(tl.load(ke_ptr + row), tl.minimum(span_start + span, width))
    if first < stop:
        GROUPS: tl.constexpr = HEAD_SIZE // 32
        offs_h = tl.arange(0, BLOCK_H).to(tl.int64)
        weights = tl.load(weights_ptr + row * stride_wm + offs_h * stride_wh, offs_h < heads, 0.0)
        offs_h = offs_h[:, None]
        q = _mqa.load_vectors(
            q_ptr + row * stride_qm + offs_h * stride_qh,
            stride_qd,
            q_exponents_ptr + (row * heads + offs_h) * GROUPS,
            offs_h < heads,
            FORMAT,
            HEAD_SIZE,
            BLOCK_D,
        )
        for start in range(first, stop, BLOCK_N):
            offs_n = start + tl.arange(0, BLOCK_N).to(tl.int64)
            keys = _mqa.load_vectors(
                kv_ptr + offs_n[:, None] * stride_kn,
                stride_kd,
                kv_exponents_ptr + offs_n[:, None] * GROUPS,
                offs_n[:, None] < stop,
                FORMAT,
                HEAD_SIZE,
                BLOCK_D,
            )
            logits = _mqa.score(keys, tl.load(scale_ptr + offs_n, offs_n < stop, 0.0), q, weights)
            tl.store(out_ptr + row * width + offs_n, logits, offs_n < stop)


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

    Args:
        q: [M, H, D] float8_e4m3fn or float8_e4m3fnuz; or MXFP4 as [M, H, D/2] uint8.
        kv: [N, D] or [N, D/2], of the same dtype.
        kv_scale: [N] float32.
        weights: [M, H] float32.
        ks, ke: [M] int32.
        q_exponents, kv_exponents: For MXFP4, its e8m0 scales: [M, H, D/32] and [N, D/32] uint8.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None), _mqa.FORMATS, device)
    rows, heads, head_bytes = q.shape
    _runtime.require("kv", kv, (None, head_bytes), [q.dtype], device)
    _runtime.require("kv_scale", kv_scale, (len(kv),), [torch.float32], device)
    _runtime.require("weights", weights, (rows, heads), [torch.float32], device)
    ks, ke = _runtime.require_windows(ks, ke, rows, device)
    q_bytes, kv_bytes = q.view(torch.uint8), kv.view(torch.uint8)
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
        exponents = (q_bytes, kv_bytes)  # not read
    tiling = _mqa.head_tiling(heads, head_bytes * (2 if q.dtype == torch.uint8 else 1))

    out = torch.empty(rows, len(kv), dtype=torch.float32, device=device)
    if clean_logits:
        out.fill_(-torch.inf)
    if out.numel():
        with _runtime.launching_on(device):
            _logits_kernel[(rows * triton.cdiv(len(kv), _SPAN),)](
                *(out, q_bytes, kv_bytes, kv_scale.contiguous(), weights, ks, ke, *exponents),
                *(heads, len(kv), _SPAN),
                *(*q.stride(), *kv.stride(), *weights.stride()),
                FORMAT=_mqa.FORMATS[q.dtype],
                BLOCK_N=512 if _runtime.INTERPRETED else 64,
                **tiling,
            )
    return out
