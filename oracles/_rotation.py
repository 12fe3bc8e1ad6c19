"""Batches that repeat a few rows, each time rotated: how to make one, and how to recognise one."""

from collections.abc import Sequence

import numpy as np
import torch

from kernelfuzz._core.case import bits

_COLUMNS_PER_TURN = 7919
_MOST_KINDS = 1 / 2  # of the rows; with more, looking for repeats would save little


def rotated(rows: torch.Tensor, which: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """`rows[which]`, each rotated by its number of turns."""
    width = rows.shape[1]
    starts = (2 * width * which + turns * _COLUMNS_PER_TURN % max(width, 1)).to(rows.device)
    windows = torch.cat([rows, rows], 1).view(-1).unfold(0, width, 1)
    return windows.gather(0, starts[:, None].expand(-1, width))  # twice as fast as indexing


def unrepeated_rows(
    matrices: Sequence[torch.Tensor], vectors: Sequence[torch.Tensor]
) -> torch.Tensor | None:
    """The rows that are left without those which repeat an earlier one, or None for all.

    A repeat has the same bits in every vector, and in every matrix after one turn for each row
    between the two. A sum only suggests which row that may be: every element is compared.
    """
    first = bits(matrices[0])
    columns = torch.stack([first.sum(1, dtype=first.dtype), *map(bits, vectors)]).tolist()
    marks = list(zip(*columns, strict=True))
    # The first rows of a batch are not rotated, so the last of each kind is the model.
    last = {mark: row for row, mark in enumerate(marks)}
    if len(last) > _MOST_KINDS * len(marks):
        return None
    models, kinds = map(torch.from_numpy, np.unique([last[m] for m in marks], return_inverse=True))
    turns = torch.arange(len(marks)) - models[kinds]
    differs = torch.zeros(len(marks), dtype=torch.bool, device=first.device)
    for matrix in map(bits, matrices):
        differs |= (rotated(matrix[models], kinds, turns) != matrix).any(1)
    labels = np.where(differs.cpu().numpy(), -1 - np.arange(len(marks)), kinds.numpy())
    return torch.from_numpy(np.sort(np.unique(labels, return_index=True)[1]))
