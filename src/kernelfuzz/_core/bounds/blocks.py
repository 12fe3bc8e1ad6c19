"""Applies a rule to a large tensor block by block.

A rule makes a dozen temporaries. In blocks they take little memory, and on a CPU stay in cache.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball

Part = Callable[[Tensor], Tensor]  # takes the block out of any tensor that broadcasts to the whole


def block_size(tensor: Tensor) -> int:
    return 2**16 if tensor.is_cpu else 2**25


def _blocks(shape: Sequence[int], free: int, size: int, count: int) -> Iterator[tuple[slice, ...]]:
    """Splits the first `free` axes of `count` elements, outermost first."""
    if count <= size or not free:
        yield ()
        return
    row = count // shape[0]
    rows = max(size // row, 1)
    for start in range(0, shape[0], rows):
        for rest in _blocks(shape[1:], free - 1, size, row):
            yield (slice(start, start + rows), *rest)


def _all_of(tensor: Tensor) -> Tensor:
    return tensor


def joined(compute: Callable[[Part], Sequence[Tensor]], whole: Tensor) -> Sequence[Tensor]:
    """The results of an elementwise function of tensors that have the shape of `whole`."""
    size, count = block_size(whole), whole.numel()
    if count <= size:
        return compute(_all_of)
    results: list[Tensor] = []
    for block in _blocks(whole.shape, whole.dim(), size, count):
        pieces = compute(itemgetter(block))
        results = results or [torch.empty_like(whole, dtype=each.dtype) for each in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[block] = piece
    return results


def in_blocks(
    compute: Callable[[Part], Ball],
    whole: Tensor,
    output: Tensor,
    free: int,
    value: Tensor | None = None,
) -> Ball:
    """`output` shares its first `free` axes with `whole`, and nothing is mixed along them.

    A `value` that is known already is not put together again.
    """
    size = block_size(whole)
    if whole.numel() <= size or not free or output.is_complex():
        return compute(_all_of)
    radius, known = torch.empty_like(output, dtype=torch.float64), value is not None
    value = torch.empty_like(radius) if value is None else value
    exact_so_far, exact_blocks = True, []
    for block in _blocks(whole.shape, free, size, whole.numel()):

        def part(tensor: Tensor, block: tuple[slice, ...] = block) -> Tensor:
            own = zip(block[whole.dim() - tensor.dim() :], tensor.shape, strict=False)
            return tensor[tuple(each if length > 1 else slice(None) for each, length in own)]

        ball = compute(part)
        if ball is NotImplemented:
            return ball  # type: ignore[no-any-return]
        if not known:
            value[block] = ball.value
        if ball.radius is None:
            exact_blocks.append(block)
        else:
            radius[block] = ball.radius
            exact_so_far &= ball.exact_so_far
    if sum(value[block].numel() for block in exact_blocks) == value.numel():
        return Ball(value)
    for block in exact_blocks:
        radius[block] = 0
    return Ball(value, radius, exact_so_far)
