"""Chooses the tiles and splits of an attention kernel, and launches it.

Only shapes decide, so nothing waits for the GPU and a call can be captured in a graph.
"""

from dataclasses import dataclass

import torch

from kernelfuzz.kernels import _attention, _narrow, _runtime

DTYPES = (torch.bfloat16, torch.float16)
LATENT = 512  # the width of MLA's values
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_MAX_SPLITS = 3 if _runtime.INTERPRETED else 64
_ENDLESS = 2**30  # a distance beyond any context, whose sum with a position still fits 32 bits


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int = 4
    stages: int = 2
    programs: int = 264  # keys are split until there are about so many: two for each of 132 SMs


def _tiling(rows: int, scores: int, width: int, latent: bool, device: torch.device) -> Tiling:
    """`rows` is the mean for one request and KV head, and `scores` is the most for the whole call.

    Only Hopper's tiles have been timed.
    """
    if _runtime.INTERPRETED:  # its time goes by the number of steps
        return Tiling(min(max(_runtime.power_of_2(rows), 16), 256), 256, programs=1)
    if _runtime.architecture(device) != "sm90":  # these fit 64 KiB of shared memory
        return Tiling(64 if rows > 32 and width <= 128 else 16, 32 if width <= 256 else 16)
    if latent and scores <= 2**20:  # so little work that a program's latency is what counts
        return Tiling(16, 64, warps=8, programs=132)
    if latent:
        return Tiling(64, 64, warps=8, programs=132) if rows > 32 else Tiling(16, 64, stages=3)
    if width > 256:
        return Tiling(16, 32, stages=3)
    if rows <= 32:
        return Tiling(16 if rows <= 16 else 32, 128 if width <= 128 else 64, stages=3)
    if rows > 128 and 64 < width <= 128:
        return Tiling(128, 64, warps=8, stages=5, programs=132)
    return Tiling(64, 64)


def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    block_table: torch.Tensor,
    scale: float,
    *,
    query_starts: torch.Tensor | None = None,
    context_lens: torch.Tensor | None = None,
    window: int | None = None,
    causal: bool = True,
    softcap: float | None = None,
    alibi: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    v_scale: float = 1.0,
    splits: int | None = None,
    return_lse: bool = False,
) -> Result:
    """q is [B, n, H, D], or [T, H, D] with `query_starts`. The kernel says what None means."""
    device, (heads, head_size) = q.device, q.shape[-2:]
    for name, value in (("window", window), ("softcap", softcap), ("splits", splits)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} is {value}, but should be positive or None")
    _runtime.require("alibi", alibi, (heads,), [torch.float32], device)
    _runtime.require("sinks", sinks, (heads,), [torch.float32], device)
    width = LATENT if v_cache is None else head_size
    out = q.new_empty(*q.shape[:-1], width)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    if not out.numel():
        return out if lse is None else (out, lse)

    requests, (page, kv_heads) = len(block_table), k_cache.shape[1:3]
    group, row_count = heads // kv_heads, out.numel() // width
    mean_rows = _runtime.cdiv(row_count, requests * kv_heads)
    capacity = block_table.shape[1] * page
    tiling = _tiling(mean_rows, row_count * capacity, width, v_cache is None, device)
    tiles = busy_tiles = requests * _runtime.cdiv(mean_rows, tiling.rows)
    if query_starts is not None:
        q, tiles = q[None], len(q) * group // tiling.rows + requests

    behind = min(window or _ENDLESS, _ENDLESS) - 1
    steps = _runtime.cdiv(min(capacity, behind + 1), tiling.keys)
    splits = splits or tiling.programs // (busy_tiles * kv_heads)
    splits = max(min(splits, steps, _MAX_SPLITS), 1)
    parts, part_lse = out, lse
    if splits > 1:
        parts = q.new_empty(row_count, splits, width, dtype=torch.float32)
        part_lse = q.new_empty(row_count, splits, dtype=torch.float32)

    name = "native" if k_cache.dtype == q.dtype else _narrow.format_of(k_cache.dtype, device)
    values = None if v_cache is None else _narrow.passed(v_cache, name)
    with _runtime.launching_on(device):
        _attention.attention_kernel[(tiles * kv_heads, splits)](
            *(parts, part_lse, q, _narrow.passed(k_cache, name), values),
            *(_runtime.packed(query_starts), _runtime.packed(context_lens), block_table),
            *(_runtime.packed(alibi), _runtime.packed(sinks)),
            *(q.stride(), k_cache.stride(), None if values is None else values.stride()),
            *(*block_table.stride(), requests, q.shape[1], kv_heads, group, capacity),
            *(behind, 0 if causal else behind, float(scale), float(v_scale)),
            None if softcap is None else float(softcap),
            FORMAT=name,
            PAGE=page,
            HEAD_SIZE=head_size,
            WIDTH=width,
            BLOCK_M=tiling.rows,
            BLOCK_N=tiling.keys,
            BLOCK_D=max(_runtime.power_of_2(width), 16),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            _merge(out, lse, parts, part_lse)
    return out if lse is None else (out, lse)


def _merge(
    out: torch.Tensor, lse: torch.Tensor | None, parts: torch.Tensor, part_lse: torch.Tensor | None
) -> None:
    row_count, splits, width = parts.shape
    elements, columns = (2**19, 512) if _runtime.INTERPRETED else (2**12, 64)
    block_s = _runtime.power_of_2(splits)
    block_r = min(elements // (block_s * columns), 64)
    grid = (_runtime.cdiv(row_count, block_r), _runtime.cdiv(width, columns))
    _attention.merge_kernel[grid](
        out, lse, parts, part_lse, row_count, splits, width, block_r, block_s, columns
    )
