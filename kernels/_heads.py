"""Tiles of a token's heads, for kernels that touch each element once."""

import triton
import triton.language as tl

from kernelfuzz.kernels._runtime import cdiv, power_of_2

_TILE = 1024  # elements: one vector of 16 bytes for each thread of four warps


def tiling(tokens: int, heads: int, size: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the constants that `tile` needs, with the number of warps."""
    columns = min(power_of_2(size), _TILE)
    rows = min(power_of_2(heads), _TILE // columns)
    constants = {"HEADS": heads, "SIZE": size, "ROWS": rows, "COLUMNS": columns}
    grid = tokens, cdiv(heads, rows) * cdiv(size, columns)
    return grid, constants | {"num_warps": max(rows * columns // 256, 1)}


@triton.jit
def tile(
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's token, heads [ROWS, 1] and columns [1, COLUMNS]. Any stride may be huge."""
    across: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    heads = tl.program_id(1) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.program_id(0).to(tl.int64), heads.to(tl.int64), columns.to(tl.int64)
