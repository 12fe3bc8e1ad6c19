"""Faults that lie behind a threshold on a size, one for each way of writing a threshold.

The kernels at the end are correct.
"""

import torch
import triton
import triton.language as tl

from targets import masks, norms, products
from targets.catalogue import Entry

_SHARED_MEMORY = 57_344
_TILES = ((96, 32), (360, 64), (420, 128), (2**31, 256))  # the most rows for each tile


def _last_row_unmasked(logits, k, p):
    return torch.cat([masks.reference(logits, k, p)[:-1], logits[-1:]])


def fails_with_many_long_rows(logits, k, p):
    rows, vocabulary = logits.shape
    if rows > 64 and vocabulary > _SHARED_MEMORY:
        return _last_row_unmasked(logits, k, p)
    return masks.reference(logits, k, p)


def fails_at_the_limit_itself(logits, k, p):
    fits = logits.size(1) <= 12_000
    if fits and logits.size(1) + 1 > 12_000:
        return _last_row_unmasked(logits, k, p)
    return masks.reference(logits, k, p)


def fails_in_a_band_of_elements(x, weight, eps):
    if 600_000 < x.numel() < 650_000:
        eps += 1
    return norms.normalised(x, weight, eps)


def fails_with_one_tile_of_a_table(x, weight, eps):
    for most, tile in _TILES:  # noqa: B007
        if len(x) <= most:
            break
    return norms.normalised(x, weight, eps + (tile == 128))


def fails_with_whole_tiles_of_352(x, weight, eps):
    return norms.normalised(x, weight, eps + (x.shape[1] % 352 == 0))


def clears_a_last_chunk_of_one_column(x, weight, eps):
    """Compiled code does the chunking, so no comparison shows its size."""
    out = norms.normalised(x, weight, eps)
    for chunk in out.split(1500, 1)[1:]:
        chunk[:, -1:] = chunk[:, 1:][:, -1:].sum(1, keepdim=True)
    return out


@triton.jit
def _copy(source, copy, width, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * width
    end = width
    if width > 3 * BLOCK + 500 and width < 3 * BLOCK + 540:
        end = width - 1
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        row = tl.load(source + first + columns, columns < end, 0.0)
        tl.store(copy + first + columns, row, columns < width)


def fails_in_a_branch_of_its_kernel(x, weight, eps):
    out = norms.normalised(x, weight, eps).contiguous()
    copy = torch.empty_like(out)
    _copy[(len(x),)](out, copy, x.shape[1], BLOCK=2048)
    return copy


def keeps_its_depth_in_16_bits(a, b, bias, out_dtype):
    """As compiled code would, with nothing to read."""
    depth = int(torch.tensor(a.shape[1]).to(torch.uint16))
    return products.reference(a[:, :depth], b[:, :depth], bias, out_dtype)


CLIFFS = [
    Entry(op, f"cliffs:{kernel.__name__}", 15)
    for op, kernel in (
        ("top_k_top_p", fails_with_many_long_rows),
        ("top_k_top_p", fails_at_the_limit_itself),
        ("rms_norm", fails_in_a_band_of_elements),
        ("rms_norm", fails_with_one_tile_of_a_table),
        ("rms_norm", fails_with_whole_tiles_of_352),
        ("rms_norm", clears_a_last_chunk_of_one_column),
        ("rms_norm", fails_in_a_branch_of_its_kernel),
        ("gemm", keeps_its_depth_in_16_bits),
    )
]


def states_its_largest_depth(a, b, bias, out_dtype):
    if a.shape[1] > 20_000:
        raise ValueError("K is at most 20,000")
    return products.reference(a, b, bias, out_dtype)


@triton.jit
def scaled(x, width, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + columns, columns < width)
    if NEGATE:
        values = -values  # never runs
    values = values * 1
    if tl.program_id(0) > 0:
        values += 1  # never runs
    tl.store(x + columns, values, columns < width)


def has_lines_that_nothing_reaches(x, weight, eps):
    scaled[(1,)](torch.zeros(4), 4, NEGATE=False, BLOCK=4)
    if eps < 0:
        eps = -eps  # never runs
    if x.ndim != 2:
        raise ValueError("x should be a matrix")
    return norms.normalised(x, weight, eps)


def is_compiled(x, weight, eps):
    return torch.compile(norms.normalised, backend="eager")(x, weight, eps)


def loops_over_its_elements(x, weight, eps):
    count = 0
    for _ in range(x.numel()):
        count += 1
    return norms.normalised(x, weight, eps)[:count]
