"""What has to stay as the example has it."""

import re
from collections.abc import Collection

import torch

from kernelfuzz._core.case import bits, tensors
from kernelfuzz._ops._inference.example import Example
from kernelfuzz._ops._inference.probing import Place


def place_of(example: Example, text: str) -> Place | None:
    """An axis may be named by a tensor that has it, as in "q[-1]"."""
    match = re.fullmatch(r"(\w+)\[(-?\d+)\]", text)
    values = tensors(example.args).get(match[1]) if match else None
    if match is None or values is None or not -values.ndim <= int(match[2]) < values.ndim:
        return None
    return match[1], int(match[2]) % values.ndim


def held_places(example: Example, fixed: Collection[str]) -> set[Place]:
    whole = {name: values for name, values in tensors(example.args).items() if name in fixed}
    places = {(name, dim) for name, values in whole.items() for dim in range(values.ndim)}
    numbers = [example.args[name] for name in fixed if type(example.args.get(name)) is int]
    for name, values in tensors(example.args).items():
        places |= {(name, dim) for dim, size in enumerate(values.shape) if size in numbers}
    return places | {place for text in fixed if (place := place_of(example, text))}


def repeats_a_half(values: torch.Tensor) -> bool:
    """As RoPE's tables do, of which a kernel may read either half."""
    if not values.is_floating_point() or values.ndim == 0 or values.shape[-1] % 2:
        return False
    raw = bits(values)
    halves, pairs = raw.chunk(2, -1), (raw[..., ::2], raw[..., 1::2])
    varies = bool((raw != raw[..., :1]).any())
    return varies and (torch.equal(*halves) or torch.equal(*pairs))
