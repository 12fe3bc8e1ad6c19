"""Multi-head latent attention over the keys that an indexer has chosen for each token."""

import torch

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels._attention_launch import DTYPES, Result, attend

__all__ = ["sparse_mla"]


def sparse_mla(
    q: torch.Tensor,
    kv: torch.Tensor,
    ids: torch.Tensor,
    scale: float,
    *,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """softmax(scale·q·k)·v over the rows of kv in `ids`. A value is its key's first 512 elements.

    Returns [T, H, 512] in q's dtype, and with `return_lse` also [T, H] float32. A token that sees
    no key gets 0, and an lse of -inf.

    Args:
        q: [T, H, D] bfloat16 or float16, where D is 512 or 576.
        kv: [N, D] in q's dtype.
        ids: [T, k] int32, in any order. -1 is skipped.
        sinks: [H] float32, the score of one more key, whose value is 0.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None), DTYPES, device)
    if q.shape[2] not in (512, 576):
        raise ValueError(f"q has heads of size {q.shape[2]}, but should have 512 or 576")
    _runtime.require("kv", kv, (None, q.shape[2]), [q.dtype], device)
    _runtime.require("ids", ids, (len(q), None), [torch.int32], device)
    # Each token is a request, and its ids are a table of blocks that hold one key each.
    result = attend(
        q[:, None], kv[:, None, None], None, ids, scale, sinks=sinks, return_lse=return_lse
    )
    return (result[0][:, 0], result[1][:, 0]) if isinstance(result, tuple) else result[:, 0]
