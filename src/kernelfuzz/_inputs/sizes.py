"""The sizes at which kernels change their ways."""

from collections.abc import Sequence

from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._inputs.choices import pick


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
# The hidden and intermediate sizes of Llama, Qwen, Gemma, DeepSeek, Mistral and gpt-oss.
MODEL_WIDTHS = (
    *(896, 1152, 1536, 2304, 2560, 2880, 3072, 3584, 4096, 4608, 5120, 5376, 7168, 8192),
    *(9216, 11008, 12288, 13824, 14336, 18432, 18944, 21504, 25600, 27648, 28672, 29568),
)

# For the axes that an operation says nothing of: an innermost one, one that counts heads or the
# like, and the size of a group.
COLUMNS = (TINY_WIDTHS, TINY_WIDTHS, TILE_WIDTHS, TILE_WIDTHS, WIDE_WIDTHS, ANY_WIDTHS[: 53 * 7])
COUNTS = (FEW_ROWS, (1, 2, 4, 8), (7, 8, 12, 14, 16, 17, 24, 28, 32, 33, 40, 64))
GROUPS = (1, 2, 4, 8, 16, 32, 32, 64, 128, 128, 3, 96)


def any_up_to(largest: int) -> tuple[int, ...]:
    return tuple(width for width in ANY_WIDTHS if width <= largest)


def size(rng: Generator, contract: Contract, axis: str, *classes: Sequence[int]) -> int:
    """A size from one of the equally likely classes, moved to the nearest that is allowed."""
    allowed = contract.sizes.get(axis, ())
    # Every listed size gets its turn, and so does the start of a range.
    if 0 < len(allowed) <= 64 and rng.random() < 0.5:
        return pick(rng, allowed)
    return contract.nearest(axis, pick(rng, pick(rng, classes)))
