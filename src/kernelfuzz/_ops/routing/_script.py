"""The assertions of a router's reproducer."""

from kernelfuzz._core.case import Args
from kernelfuzz.oracles import _routing as oracle

_CHOICE = """\
weights, ids = out[0].double(), out[1].long()
for t, row in enumerate(logits.double()):
    mine = ids[t]
    assert ((mine >= 0) & (mine < len(row))).all(), f"row {{t}} has no such expert: {{mine}}"
    assert len(mine.unique()) == k, f"row {{t}} has an expert twice: {{mine}}"
    if row.isnan().any():
        continue
    scores = {scores}
    # What fp32 can explain: the rounding of each score, and of its sum with the bias.
    error = scores * (2**-24 * ({roundings})).clamp(max=32).expm1() + {floor}
    ranks = scores{bias}
    blur = {blur}
    beats = (ranks - blur > (ranks + blur)[mine].min()).index_fill(0, mine, False)
"""
_UNGROUPED = """\
    assert not beats.any(), f"row {t} chooses {mine.tolist()}, not {ranks.topk(k)[1].tolist()}"
"""
_GROUPED = """\
    used, barred = mine // (len(row) // groups), beats.view(groups, -1).any(1)
    low, high = ((ranks + x * blur).view(groups, -1).topk(2)[0].sum(1) for x in (-2, 2))
    kept = torch.where(barred, low, high).topk(top_groups)[1]
    room = (low > high[used].min()).index_fill(0, used, True).sum() <= top_groups
    assert room and not barred[used].any() and not barred[kept].any(), (
        f"row {t} chooses {mine.tolist()}, but the best groups are {kept.tolist()}"
    )
"""
_ORDER = """\
    rising = (ranks - blur)[mine] > (ranks + blur)[mine].cummin(0)[0]
    assert not rising.any(), f"row {t} gives the ranks {ranks[mine].tolist()}, out of order"
"""
_WEIGHTS = """\
    least, most = (scores - error).clamp(min=0)[mine], (scores + error)[mine]
    if renormalize:
        others = most.sum() - most, least.sum() - least
        least, most = least / (least + others[0] + {eps}), most / (most + others[1])
    slack = (k + 4) * 2**-24
    least, most = least * {scale} * (1 - slack) - 2**-125, most * {scale} * (1 + slack) + 2**-125
    off = (weights[t] < least) | (weights[t] > most) | ~weights[t].isfinite()
    assert not off.any(), (
        f"row {{t}} has the weights {{weights[t].tolist()}}, "
        f"not from {{least.tolist()}} to {{most.tolist()}}"
    )
"""
_POSITIONS = "assert out[2].T.flatten().tolist() == list(range(ids.numel())), out[2]\n"


def script(args: Args, contract: oracle.RouterContract) -> str:
    softmax, biased = oracle.scoring(args) == "softmax", "bias" in args
    spread = "row.max() - row + row.max().abs()" if softmax else "(-row).clamp(min=0)"
    choice = _CHOICE.format(
        scores="row.softmax(0)" if softmax else "row.sigmoid()",
        roundings=f"3 * ({spread}) + 8" + " + len(row)" * softmax,
        floor="2**-125" if softmax else f"{contract.sigmoid_error!r} + 2**-125",
        bias=" + bias" * biased,
        blur="error" + " + ranks.abs() * 2**-24" * biased,
    )
    weights = _WEIGHTS.format(scale="scale" if "scale" in args else 1, eps=contract.renormalize_eps)
    order = _ORDER if contract.order == "by_score" else ""
    positions = _POSITIONS if args.get("token_expert_indices") else ""
    return choice + (_GROUPED if "groups" in args else _UNGROUPED) + order + weights + positions
