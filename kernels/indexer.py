"""The sparse-attention indexer: logits, then the k best keys of each window."""

import torch

from kernelfuzz.kernels.mqa_logits import mqa_logits
from kernelfuzz.kernels.window_top_k import window_top_k

__all__ = ["indexer"]

_LOGITS_AT_ONCE = 2**27  # half a GiB


def indexer(
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_scale: torch.Tensor,
    weights: torch.Tensor,
    ks: torch.Tensor,
    ke: torch.Tensor,
    k: int,
    *,
    chunk_rows: int | None = None,
) -> torch.Tensor:
    """`window_top_k` of the FP8 `mqa_logits`, for `chunk_rows` queries at a time.

    The logits are never cleaned, since the selection reads nothing outside its windows.
    """
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows is {chunk_rows}, but should be at least 1")
    if not len(q) == len(weights) == len(ks) == len(ke):
        raise ValueError("q, weights, ks and ke should have the same number of rows")
    step = chunk_rows or max(_LOGITS_AT_ONCE // max(len(kv), 1), 1)
    pieces = []
    for start in range(0, max(len(q), 1), step):
        rows = slice(start, start + step)
        logits = mqa_logits(q[rows], kv, kv_scale, weights[rows], ks[rows], ke[rows])
        pieces.append(window_top_k(logits, ks[rows], ke[rows], k))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
