"""Reproduces a fault in a grouped_moe_gate kernel. It ends quietly if the kernel is right."""

import os
from math import inf, nan  # noqa: F401

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")


def target(logits, bias, k, groups, top_groups, renormalize, scale):
    from vllm._custom_ops import grouped_topk
    return grouped_topk(logits, groups, top_groups, k, renormalize, scale, bias, 1)


logits = torch.tensor([[-inf, 0]], dtype=torch.float32, device=device)
bias = torch.tensor([0, -10], dtype=torch.float32, device=device)
k = 1
groups = 1
top_groups = 1
renormalize = False
scale = 1.0


def call(logits=logits, bias=bias, k=k, groups=groups, top_groups=top_groups, renormalize=renormalize, scale=scale):
    return target(logits.clone(), bias.clone(), k, groups, top_groups, renormalize, scale)


out = call()
weights, ids = out[0].double(), out[1].long()
for t, row in enumerate(logits.double()):
    mine = ids[t]
    assert ((mine >= 0) & (mine < len(row))).all(), f"row {t} has no such expert: {mine}"
    assert len(mine.unique()) == k, f"row {t} has an expert twice: {mine}"
    if row.isnan().any():
        continue
    scores = row.sigmoid()
    # What fp32 can explain: the rounding of each score, and of its sum with the bias.
    error = (scores * 2**-24 * (3 * (row.abs()) + 8)).nan_to_num(0) + 2**-23
    ranks = scores + bias
    blur = error + ranks.abs() * 2**-24
    beats = (ranks - blur > (ranks + blur)[mine].min()).index_fill(0, mine, False)
    used, barred = mine // (len(row) // groups), beats.view(groups, -1).any(1)
    low, high = ((ranks + x * blur).view(groups, -1).topk(2)[0].sum(1) for x in (-2, 2))
    kept = torch.where(barred, low, high).topk(top_groups)[1]
    room = (low > high[used].min()).index_fill(0, used, True).sum() <= top_groups
    assert room and not barred[used].any() and not barred[kept].any(), (
        f"row {t} chooses {mine.tolist()}, but the best groups are {kept.tolist()}"
    )
    total = scores[mine].sum() if renormalize else 1
    due = scores[mine] / total * scale
    bound = (error[mine].sum() + 2**-24) / total * due if renormalize else 0
    bound = 2 * (bound + error[mine] / total * scale)
    assert weights[t].isfinite().all() and not ((weights[t] - due).abs() > bound).any(), (
        f"row {t} has the weights {weights[t].tolist()}, not {due.tolist()}"
    )
