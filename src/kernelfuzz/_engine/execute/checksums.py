"""Short names for inputs and outputs, which are the same wherever the bits are."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.case import bits

_CHUNK = 2**24
# Odd, so that multiplying by one loses nothing.
_BY_POSITION, _FIRST, _SECOND = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD


def checksum(value: Any) -> str:
    leaves = tree_leaves(sorted(value.items()) if isinstance(value, Mapping) else value)
    parts = [
        (leaf.dtype, tuple(leaf.shape), _sum(leaf)) if isinstance(leaf, torch.Tensor) else leaf
        for leaf in leaves
    ]
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def _sum(tensor: torch.Tensor) -> int:
    """On the tensor's device, as copying it out to hash it would take longer than judging it.

    Each word is scrambled with its position, and a sum modulo 2^64 is the same in any order.
    """
    words, total = bits(tensor).flatten(), 0
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        mixed = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device)
        mixed.mul_(_BY_POSITION).add_(chunk).mul_(_FIRST)
        total += int(mixed.bitwise_xor_(mixed >> 29).mul_(_SECOND).sum())
    return total % 2**64
