"""Reproduces a fault in a moe_gate kernel. It ends quietly if the kernel is right."""

import os
from math import inf, nan  # noqa: F401

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")


def target(logits, k, renormalize, scale=1.0):
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate
    return moe_fused_gate(logits, None, k, 'softmax', 0, renormalize, scale, True)


checks = []


def lay_out(values, shape, strides, offset, size, fill):
    """`values` as a view into a larger buffer, and a check that the rest stays as it was."""
    if values.shape != shape:  # not the case's own tensor
        return values.clone()
    buffer = torch.full((size,), fill, dtype=values.dtype, device=device)
    view = buffer.as_strided(values.shape, strides, offset).copy_(values)

    def untouched():
        view.fill_(fill)
        raw = buffer.view(torch.uint8).view(size, -1)
        return bool((raw == raw[-1]).all())

    checks.append(untouched)
    return view


logits = torch.tensor([[0, 1], [0, 1], [0, 1]], dtype=torch.float32, device=device)
k = 1
renormalize = False


def call(logits=logits, k=k, renormalize=renormalize):
    return target(lay_out(logits, (3, 2), (1073741824, 1), 256, 2147484162, nan), k, renormalize)


out = call()
weights, ids = out[0].double(), out[1].long()
for t, row in enumerate(logits.double()):
    mine = ids[t]
    assert ((mine >= 0) & (mine < len(row))).all(), f"row {t} has no such expert: {mine}"
    assert len(mine.unique()) == k, f"row {t} has an expert twice: {mine}"
    if row.isnan().any():
        continue
    scores = row.softmax(0)
    # What fp32 can explain: the rounding of each score, and of its sum with the bias.
    error = (scores * 2**-24 * (3 * (row.max() - row + row.max().abs()) + 8 + len(row))).nan_to_num(0) + 2**-125
    ranks = scores
    blur = error
    beats = (ranks - blur > (ranks + blur)[mine].min()).index_fill(0, mine, False)
    assert not beats.any(), f"row {t} chooses {mine.tolist()}, not {ranks.topk(k)[1].tolist()}"
    total = scores[mine].sum() if renormalize else 1
    due = scores[mine] / total * 1
    bound = (error[mine].sum() + 2**-24) / total * due if renormalize else 0
    bound = 2 * (bound + error[mine] / total * 1)
    assert weights[t].isfinite().all() and not ((weights[t] - due).abs() > bound).any(), (
        f"row {t} has the weights {weights[t].tolist()}, not {due.tolist()}"
    )
assert all(check() for check in checks), "memory outside a tensor was changed"
