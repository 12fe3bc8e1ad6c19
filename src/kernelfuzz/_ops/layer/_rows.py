"""What the operations on a token's row share: their widths, and rows that repeat."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE

HALVES = [torch.bfloat16, torch.float16]
HIDDEN_SIZES = (128, 576, 768, 896, 1536, 2880, 3584, 4096, 5120, 7168, 8192, 12288, 18432)
POOL = 127  # distinct rows: a prime, so that no tile size sees the same row twice


def with_tokens(shape: Shape, contract: Contract) -> Shape:
    """Many of these kernels take no empty batch, so a contract has to ask for one."""
    return shape if shape["T"] or "T" in contract.sizes else shape | {"T": 1}


def with_a_width(rng: Generator, shape: Shape, contract: Contract, usual: Sequence[int]) -> Shape:
    """A third of the rows are as wide as in a model, for which kernels have their fast paths."""
    width = contract.nearest("D", pick(rng, usual))
    as_served = rng.random() < 1 / 3 and ROWS_BEFORE not in shape and shape["T"] * width <= 2**22
    return with_tokens(shape | {"D": width} if as_served else shape, contract)


def repeated(
    pool: np.ndarray | torch.Tensor, count: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`count` rows, within what `dtype` holds. A batch may be far too large to draw each of."""
    largest = torch.finfo(dtype).max
    rows = torch.as_tensor(pool).double().clamp(-largest, largest).to(dtype).to(device)
    return rows[torch.arange(count, device=device) % max(len(rows), 1)]
