"""The sparse-attention indexer's logits over contiguous keys.

A program holds a block of keys and streams queries past it: that moves fewer bytes than the
reverse, and a format that needs widening is widened once. The block is scored in small tiles, so
that the dots take few registers while the cost of fetching a query is spread over many keys.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelfuzz.kernels import _mqa, _narrow, _runtime

__all__ = ["mqa_logits"]

_TILE = 1024 if _runtime.INTERPRETED else 64  # keys in one dot
# Queries for each program. The last wave of programs is short, so that the SMs finish together.
_LONG, _SHORT = tl.constexpr(64), tl.constexpr(16)
_WAVE = 4 * _runtime.SMS


@triton.jit
def _concatenate(parts: tl.tuple) -> tl.tensor:
    COUNT: tl.constexpr = len(parts)
    whole = parts[0]
    if COUNT > 1:
        halves = tl.join(_concatenate(parts[: COUNT // 2]), _concatenate(parts[COUNT // 2 :]))
        whole = tl.reshape(tl.trans(halves), (halves.numel,))
    return whole


@triton.jit(
    do_not_specialize=[
        *("scale_ptr", "ks_ptr", "ke_ptr", "q_exponents_ptr", "kv_exponents_ptr"),
        *("batch", "width", "long_blocks"),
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
    long_blocks: tl.int32,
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
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = TILE * TILES
    GROUPS: tl.constexpr = HEAD_SIZE // 32
    tiles = tl.cdiv(width, BLOCK_N)
    block, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    begin = block * _SHORT + tl.minimum(block, long_blocks) * (_LONG - _SHORT)
    offs_m = begin + tl.arange(0, _LONG)
    mask_m = offs_m < tl.minimum(begin + tl.where(block < long_blocks, _LONG, _SHORT), batch)
    ks, ke = tl.load(ks_ptr + offs_m, mask_m, 0), tl.load(ke_ptr + offs_m, mask_m, 0)
    overlaps = tl.maximum(ks, start) < tl.minimum(ke, start + BLOCK_N)
    first, last = tl.min(tl.where(overlaps, offs_m, batch)), tl.max(tl.where(overlaps, offs_m, -1))
    if first <= last:
        offs_n, offs_h = start + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_H).to(tl.int64)
        keys: tl.tuple = ()
        for tile in tl.static_range(TILES):
            offs_key = (start + tile * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
            key_ptrs, mask_key = kv_ptr + offs_key * stride_kn, offs_key < width
            exponent_ptrs = kv_exponents_ptr + offs_key * GROUPS
            loaded = _mqa.load_vectors(
                key_ptrs, stride_kd, exponent_ptrs, mask_key, FORMAT, HEAD_SIZE, BLOCK_D
            )
            keys += (loaded,)
        scales = tl.load(scale_ptr + offs_n, offs_n < width, 0.0)
        covers = (ks <= start) & (start + BLOCK_N <= ke)
        is_inside = tl.sum(covers.to(tl.int32)) == last + 1 - first  # of every window
        for number in tl.range(first, last + 1, num_stages=2 if TMA else 3):
            row = tl.cast(number, tl.int64)
            if TMA:
                q = tl.reshape(q_ptr.load([number, 0, 0]), (BLOCK_H, BLOCK_D))
                weights = tl.reshape(weights_ptr.load([number, 0]), (BLOCK_H,))
            else:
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
            logits = _concatenate([_mqa.score(one, q, weights) for one in keys]) * scales
            low, high = 0, width
            if not is_inside:
                low, high = tl.load(ks_ptr + row), tl.minimum(tl.load(ke_ptr + row), width)
            tl.store(out_ptr + row * width + offs_n, logits, (low <= offs_n) & (offs_n < high))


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
    if out.numel() == 0:
        return out
    # Four programs fit on an SM of Hopper with twice the keys, if those are short and stay bytes.
    is_compact = name == "native" and head_bytes <= 128 and _runtime.capability(device) >= 90
    tiles = 4 if is_compact and not _runtime.INTERPRETED else 2
    key_blocks = _runtime.cdiv(len(kv), tiles * _TILE)
    long_blocks = max(rows - _runtime.cdiv(_WAVE, key_blocks) * _SHORT.value, 0) // _LONG.value
    blocks = long_blocks + _runtime.cdiv(rows - long_blocks * _LONG.value, _SHORT.value)
    # TMA costs time on the host, and its tiles have to start at multiples of 128 bytes.
    sources = operands[0], weights
    tma = is_compact and rows > 32 and heads > 16 and all(map(_runtime.suits_tma, sources))
    if tma:
        sources = (
            TensorDescriptor.from_tensor(q, [1, tiling["BLOCK_H"], tiling["BLOCK_D"]]),
            TensorDescriptor.from_tensor(weights, [1, tiling["BLOCK_H"]]),
        )
    with _runtime.launching_on(device):
        _logits_kernel[(blocks * key_blocks,)](
            *(out, sources[0], operands[1], kv_scale.contiguous(), sources[1], ks, ke, *exponents),
            *(rows, len(kv), long_blocks, *q.stride(), *kv.stride(), *weights.stride()),
            FORMAT=name,
            TILE=_TILE,
            TILES=tiles,
            TMA=tma,
            **tiling,
        )
    return out
