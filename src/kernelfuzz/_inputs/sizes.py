"""The sizes at which kernels change their ways."""

from collections.abc import Sequence

from hypothesis import strategies as st

from kernelfuzz._core.contract import Contract


def edges(*sizes: int) -> tuple[int, ...]:
    return tuple(size + step for size in sizes for step in (-1, 0, 1))


FEW_ROWS = (1, 1, 2, 2, 3, 3, 4, 5, 6)
# Libraries switch kernels at powers of two, and persistent grids wrap at 132 and 304 units.
SOME_ROWS = (0, *edges(8, 16, 32), 12, 24, 48)
MANY_ROWS = (64, 65, 65, 96, *edges(128, 256), 133, 305, 512, 513, 1024, 1025, 2049, 4097)
ROWS = (FEW_ROWS, FEW_ROWS, SOME_ROWS, MANY_ROWS)

TINY_WIDTHS = (1, 2, 3, 4, 5, *edges(8, 16, 32), 50)
TILE_WIDTHS = (*edges(64, 128, 256, 512, 1024), 100, 111, 1000, 1536, 1537)
WIDE_WIDTHS = (*edges(2048, 4096, 8192, 16384), 3000, 5000, 12289, 20000)
VOCABULARIES = (
    *(32000, 32768, 32769, 50257, 65536, 65537, 100278, 128256, 129280),
    *(131072, 151936, 200064, 248320, 262144),
)
# Beside a power of two, a last tile has one column or lacks one. These have any remainder.
ANY_WIDTHS = tuple(int(2 ** (5 + step / 53)) for step in range(53 * 11))
WIDTHS = (TINY_WIDTHS, TILE_WIDTHS, WIDE_WIDTHS, VOCABULARIES, ANY_WIDTHS)


def any_up_to(largest: int) -> tuple[int, ...]:
    return tuple(width for width in ANY_WIDTHS if width <= largest)


def size(contract: Contract, axis: str, *classes: Sequence[int]) -> st.SearchStrategy[int]:
    """A size from one of the equally likely classes, moved to the nearest that is allowed."""
    drawn = st.sampled_from(classes).flatmap(st.sampled_from)
    moved = drawn.map(lambda value: contract.nearest(axis, value))
    if axis not in contract.sizes:
        return moved
    allowed = contract.sizes[axis]
    # Every listed size gets its turn, and so does the start of a range.
    return moved | st.sampled_from(allowed) if len(allowed) <= 64 else moved


def option(contract: Contract, name: str) -> st.SearchStrategy[bool]:
    """Whether to pass a keyword."""
    return st.booleans() if name in contract.options else st.just(False)
