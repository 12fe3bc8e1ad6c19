"""Temperature, top-k, top-p, min-p and one draw per row, in one launch."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _cutoff, _draw, _launch, _rows, _runtime, _tally

__all__ = ["sample"]


@triton.jit
def _surviving_weights(source: tl.tuple, offs_col: tl.tensor) -> tl.tensor:
    rows, scale, cutoff, min_p = source
    logits = _rows.load_columns(rows, offs_col, -float("inf"))
    weights = _tally.weigh(logits, scale, True)
    return tl.where((logits >= cutoff) & (weights >= min_p), weights, 0.0)


@triton.jit(
    do_not_specialize=[
        *("k_ptr", "p_ptr", "temperature_ptr", "min_p_ptr", "seeds_ptr", "uniforms_ptr"),
        *("seed", "batch", "vectors", "stride_row", "indices_ptr"),
    ]
)
def _sample_kernel(
    ids_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    min_p_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    seed: tl.int64,
    batch: tl.int32,
    vectors: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs_row = _rows.tile_rows(ROWS)
    mask_row = offs_row < batch
    width = vectors * VECTOR
    offs_in = offs_row  # noise goes by the output, and all else by the row that it is drawn from
    if indices_ptr is not None:
        offs_in = tl.load(indices_ptr + offs_row, mask_row, 0).to(tl.int64)
    rows = (logits_ptr + offs_in * (stride_row * VECTOR), mask_row, stride_col, width)

    k, p, sharpness, min_p = None, None, 1.0, 0.0
    if k_ptr is not None:
        k = tl.load(k_ptr + offs_in, mask_row, 0)
    if p_ptr is not None:
        p = tl.load(p_ptr + offs_in, mask_row, 1.0)
    if temperature_ptr is not None:  # the floor makes 0 greedy
        sharpness = 1.0 / tl.maximum(tl.load(temperature_ptr + offs_in, mask_row, 1.0), 1e-30)
    if min_p_ptr is not None:
        min_p = tl.load(min_p_ptr + offs_in, mask_row, 0.0)
    if uniforms_ptr is not None:
        u = tl.load(uniforms_ptr + offs_row, mask_row, 0.0)
    elif seeds_ptr is not None:
        u = _draw.uniform(tl.load(seeds_ptr + offs_row, mask_row, 0), offs_row * 0, 0)
    else:
        u = _draw.uniform(seed, offs_row, 0)

    cutoff, peak, _ = _cutoff.find_cutoff(rows, k, p, sharpness, BLOCK)
    source = (rows, (peak, sharpness), cutoff, min_p)
    token = _draw.draw_column(_surviving_weights, source, width, u, BLOCK)
    tl.store(ids_ptr + offs_row, tl.maximum(token, 0), mask_row)


@_launch.planned
def _plan(
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    temperature: torch.Tensor | None,
    min_p: torch.Tensor | None,
    row_seeds: torch.Tensor | None,
    uniforms: torch.Tensor | None,
    indices: torch.Tensor | None,
) -> tuple[int, _launch.Launch]:
    """The number of draws, and their launch."""
    rows, width = _cutoff.require_filters(logits, k, p)
    _runtime.require("indices", indices, (None,), [torch.int32, torch.int64], logits.device)
    batch = rows if indices is None else len(indices)
    options = {
        "temperature": (temperature, rows, torch.float32),
        "min_p": (min_p, rows, torch.float32),
        "row_seeds": (row_seeds, batch, torch.int64),
        "uniforms": (uniforms, batch, torch.float64),
    }
    for name, (option, length, dtype) in options.items():
        _runtime.require(name, option, (length,), [dtype], logits.device)
    if batch and (rows == 0 or width == 0):
        raise ValueError(f"logits has no {'columns' if rows else 'rows'} to draw from")
    tiling, vector = _rows.tiling(batch, width), _rows.vector_width(logits)
    grid = (_runtime.cdiv(batch, tiling["ROWS"]), 1, 1)
    sizes = batch, width // vector, logits.stride(0) // vector, logits.stride(1)
    return batch, _launch.bind(_sample_kernel, logits.device, grid, *sizes, VECTOR=vector, **tiling)


def sample(
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    seed: int,
    *,
    temperature: torch.Tensor | None = None,
    min_p: torch.Tensor | None = None,
    row_seeds: torch.Tensor | None = None,
    uniforms: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Draw one token per row from softmax(logits / temperature), after top-k, top-p and min-p.

    The filters keep every tie, as in `top_k_top_p`. The logits are left as they are. Returns [B]
    int32; a row with NaN gives some token in range.

    Args:
        logits: [B, V] float32, with any strides.
        k: [B] int32 or int64, or None.
        p: [B] float32, or None.
        seed: With the row's number, it decides the draw.
        temperature: [B] float32.
        min_p: [B] float32. Tokens less likely than min_p times the best are dropped.
        row_seeds: [B] int64, in place of `seed`. A row then draws alike anywhere in a batch.
        uniforms: [B] float64 in [0, 1], in place of any seed.
        indices: [N] int32 or int64, each from 0 to B - 1, which is not checked. Output i is then
            drawn from row indices[i] with that row's filters, and `row_seeds`, `uniforms` and
            the result are [N].
    """
    vectors = (k, p, temperature, min_p, row_seeds, uniforms, indices)
    tensors = (logits, *map(_runtime.packed, vectors))
    batch, launch = _plan(*tensors)
    ids = logits.new_empty(batch, dtype=torch.int32)
    if batch:
        launch(ids, *tensors, seed % 2**63)
    return ids
