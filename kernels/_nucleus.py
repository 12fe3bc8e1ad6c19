"""Top-p alone on long rows, with each row split across programs.

The first launch finds the peak and the mass of each piece of a row. In the second, a sample of the
row brackets its cutoff, and the programs list the tokens inside the bracket and weigh those above.
The masking kernel then searches only that list, unless the bracket has missed or holds too many.

Pieces and tiles lie at fixed columns, their sums are added as integers, and the list's order does
not matter. So the cutoff has the same bits however many programs share the row.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _compact, _launch, _rows, _runtime, _select, _tally

_PIECE = tl.constexpr(32768 if _runtime.INTERPRETED else 4096)
_MOST_PIECES = tl.constexpr(128)
_SAMPLE = tl.constexpr(4096)
_PROGRAMS = 4 * _runtime.SMS  # that run at once
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# A row's scratch, in words: | mass above, in two | count | unused | peaks | masses | list |
_COUNT, _PEAKS, _MASSES, _LIST = (tl.constexpr(word) for word in (2, 32, 160, 288))

WIDTHS = range(16385, 2**19 + 1)
MOST_WORDS = 66 * 2**18  # of scratch, which is enough for 1024 of the longest rows


@triton.jit
def has_only_top_p(
    k_ptr: tl.tensor, p_ptr: tl.tensor, row: tl.tensor, width: tl.tensor
) -> tl.tensor:
    only = tl.load(p_ptr + row) < 1.0
    if k_ptr is not None:
        only &= tl.load(k_ptr + row) >= width
    return only


@triton.jit(do_not_specialize=["k_ptr", "p_ptr", "vectors", "stride_row"])
def _weigh_kernel(
    logits_ptr: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    vectors: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    VECTOR: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    split, row, width = tl.program_id(0), tl.program_id(1), vectors * VECTOR
    if has_only_top_p(k_ptr, p_ptr, row, width):
        rows = (logits_ptr + row * (stride_row * VECTOR), True, stride_col, width)
        own_ptr = scratch_ptr + row * (_LIST + ROOM)
        for piece in range(split, tl.cdiv(width, _PIECE), tl.num_programs(0)):
            offs_col = piece * _PIECE + tl.arange(0, _PIECE)
            logits = _rows.load_columns(rows, offs_col, -float("inf"))
            peak = tl.maximum(tl.max(logits), _LOWEST)
            mass = tl.sum(_tally.to_fixed(_tally.weigh(logits, (peak, 1.0), True)))
            tl.store(own_ptr + _PEAKS + piece, peak)
            tl.store(own_ptr + _MASSES + piece, _tally.from_fixed(mass))
        if split == 0:
            tl.store(own_ptr + tl.arange(0, _PEAKS), 0.0)  # the sums that the next launch adds to


@triton.jit
def _weigh_row(own_ptr: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The scale of the row's weights, and their sum."""
    pieces = tl.arange(0, _MOST_PIECES)
    peaks = tl.load(own_ptr + _PEAKS + pieces, pieces * _PIECE < width, -float("inf"))
    masses = tl.load(own_ptr + _MASSES + pieces, pieces * _PIECE < width, 0.0)
    scale = (tl.max(peaks), 1.0)
    return scale, _tally.from_fixed(
        tl.sum(_tally.to_fixed(masses * _tally.weigh(peaks, scale, True)))
    )


@triton.jit
def _bracket(source: tl.tuple, scale: tl.tuple, dropped: tl.tensor) -> tl.tuple:
    """Two logits that are likely to lie around the cutoff that drops so much weight.

    It goes by what is dropped, since a sample has few of the heavy tokens but many of the light.
    """
    sample = _select.load_sample(source, _SAMPLE)
    sample = tl.where(sample > -float("inf"), sample, float("nan"))
    shares = _tally.weigh(sample, scale, True) * (source[2] / (dropped * _SAMPLE))
    weights = tl.where(shares < 1, shares * 2**18, 2**18).to(tl.int32)
    need = tl.maximum(_select.weight_from(sample, weights, _LOWEST) - 2**18, 1)
    middle, _, _ = _select.search(sample, weights, need, 2**8)
    rank = _select.weight_from(sample, None, middle)
    # The rank varies about like a binomial count. This is 3.5 deviations, and more at the ends.
    margin = (3.5 * tl.sqrt((rank * (_SAMPLE - rank) // _SAMPLE).to(tl.float32))).to(tl.int32) + 16
    low, reached, _ = _select.search(sample, None, rank + margin, 8)
    ties = _select.weight_from(tl.where(sample == middle, sample, float("nan")), None, middle)
    high, _, _ = _select.search(sample, None, tl.maximum(rank - ties - margin - 8, 1), 8)
    low = tl.where(reached >= rank + margin, low, _LOWEST)
    return tl.maximum(low, _LOWEST), tl.where(rank - ties > margin + 8, high, float("inf"))


@triton.jit(do_not_specialize=["logits_ptr", "k_ptr", "p_ptr", "width", "stride_row"])
def _gather_kernel(
    logits_ptr: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    width: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    ROOM: tl.constexpr,
) -> None:
    split, row = tl.program_id(0), tl.program_id(1)
    if has_only_top_p(k_ptr, p_ptr, row, width):
        source = (logits_ptr + row * stride_row, stride_col, width)
        own_ptr = scratch_ptr + row * (_LIST + ROOM)
        count_ptr = (own_ptr + _COUNT).to(tl.pointer_type(tl.int32))
        scale, total = _weigh_row(own_ptr, width)
        low, high = _bracket(source, scale, (1 - tl.load(p_ptr + row)) * total)
        above = tl.zeros_like(_compact.columns(0)).to(tl.int64)
        for start in range(split * _compact.BLOCK, width, tl.num_programs(0) * _compact.BLOCK):
            tile = _compact.load_tile(source, start)
            inside = [(logits >= low) & (logits <= high) for logits in tile]
            ranks, found = _compact.rank(inside)
            first, mass = tl.atomic_add(count_ptr, found, sem="relaxed"), 0.0
            for step in tl.static_range(_compact.STEPS):
                mass += tl.where(tile[step] > high, _tally.weigh(tile[step], scale, True), 0.0)
            above += _tally.to_fixed(mass)
            if first + found <= ROOM:
                for step in tl.static_range(_compact.STEPS):
                    tl.store(own_ptr + (_LIST + first + ranks[step]), tile[step], inside[step])
        tl.atomic_add(own_ptr.to(tl.pointer_type(tl.int64)), tl.sum(above), sem="relaxed")


@triton.jit
def search_list(
    scratch_ptr: tl.tensor, row: tl.tensor, p: tl.tensor, width: tl.tensor, ROOM: tl.constexpr
) -> tl.tuple:
    """Whether the list holds the row's cutoff, and that cutoff."""
    own_ptr = scratch_ptr + row * (_LIST + ROOM)
    count = tl.load((own_ptr + _COUNT).to(tl.pointer_type(tl.int32)))
    above = _tally.from_fixed(tl.load(own_ptr.to(tl.pointer_type(tl.int64))))
    scale, total = _weigh_row(own_ptr, width)
    offs = tl.arange(0, ROOM)
    mask = (offs < count) & (count <= ROOM)
    listed = tl.load(own_ptr + _LIST + offs, mask, float("nan"))
    # Whole units of 2^-30 misplace at most ROOM·2^-31 of the mass, which is below 8e-6.
    unit = 2.0**30 / total
    weights = tl.where(mask, tl.fma(_tally.weigh(listed, scale, True), unit, 0.5), 0.0).to(tl.int32)
    need = tl.ceil(tl.maximum(tl.fma(p, total, -above), 0.5 - above) * unit).to(tl.int32)
    cutoff, reached, _ = _select.search(listed, weights, tl.maximum(need, 1), 0)
    return (need > 0) & (reached >= need), cutoff


def plan(logits: torch.Tensor) -> tuple[int, int, list[_launch.Launch]]:
    """The words of scratch, the room in a row's list, and the launches that fill the lists."""
    (batch, width), (stride_row, stride_col) = logits.shape, logits.stride()
    room, vector = 16384 if width > 65536 else 8192, _rows.vector_width(logits)

    def grid(programs: int, unit: tl.constexpr) -> tuple[int, int, int]:
        return min(max(programs // batch, 1), _runtime.cdiv(width, unit.value)), batch, 1

    device, vectors = logits.device, (width // vector, stride_row // vector, stride_col)
    weigh = _launch.bind(
        _weigh_kernel, device, grid(8 * _PROGRAMS, _PIECE), *vectors, VECTOR=vector, ROOM=room
    )
    sizes, options = (width, stride_row, stride_col), _compact.options(device)
    gather = _launch.bind(
        _gather_kernel, device, grid(_PROGRAMS, _compact.BLOCK), *sizes, ROOM=room, **options
    )
    return batch * (_LIST.value + room), room, [weigh, gather]
