"""What the two routers' records share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st

from kernelfuzz._case import Args
from kernelfuzz._errors import Fault
from kernelfuzz._generate.experts import Experts, experts
from kernelfuzz._generate.sizes import ROWS
from kernelfuzz._operation import Argument, Shape
from kernelfuzz._operations._scores import by_interest, simpler_scores
from kernelfuzz.oracles import _routing as oracle

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LOGITS = Argument(name="logits", axes=("T", "E"), types=DTYPES)
K, RENORMALIZE = Argument(name="k", types=(int,)), Argument(name="renormalize", types=(bool,))

# Whole prefill batches, past the limits of a grid's axis and of aiter's first kernel.
TOKENS = (*ROWS, (8193, 16385, 32769, 64449, 65536, 65537, 160000))
TOP_K = (1, 2, 2, 3, 4, 6, 8, 8, 10, 16, 22, 32)
SCALES = (1.0, 2.5, 2.5, 0.5, 2.827, 16.0)
_SCALARS = ("k", "groups", "top_groups", "renormalize", "scale", "scoring", "token_expert_indices")


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    experts: Experts

    def expand(self, device: torch.device) -> Args:
        shape, groups = self.shape, self.shape.get("groups", 1)
        size = (shape["T"], shape["E"])
        args = {"logits": self.experts.logits(size, shape["k"], groups, shape["dtype"], device)}
        if shape["biased"]:
            args["bias"] = self.experts.bias(shape["E"], groups).to(device)
        return args | {name: shape[name] for name in _SCALARS if name in shape}

    def families(self) -> Iterator[str]:
        return self.experts.families(self.shape["biased"], "groups" in self.shape)


def recipes(shape: Shape, contract: oracle.RouterContract) -> st.SearchStrategy[Recipe]:
    drawn = experts(shape["T"], "groups" in shape, contract.nan_rows)
    return st.builds(Recipe, st.just(shape), drawn)


def work(shape: Shape) -> int:
    return int(shape["T"] * shape["E"])


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    if axis == "E" and len(args["logits"]):
        row = args["logits"][fault.row or 0].float().nan_to_num(0, neginf=-torch.inf)
        if "bias" in args:
            yield from by_interest(row.sigmoid() + args["bias"], args["k"])
        yield from by_interest(row, args["k"])


def simpler(args: Args) -> Iterator[Args]:
    yield {**args, "logits": args["logits"].float()}
    for logits in simpler_scores(args["logits"]):
        yield {**args, "logits": logits}


def canonical(args: Args, output: Sequence[torch.Tensor], contract: oracle.RouterContract) -> Any:
    weights, ids, *rest = output
    weights = weights.masked_fill(args["logits"].isnan().any(1, keepdim=True), 0)
    if contract.order == "any":
        ids, order = ids.sort()
        weights = weights.gather(1, order)
    return weights, ids, *rest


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
    error = (scores * 2**-24 * ({roundings})).nan_to_num(0) + {floor}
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
_WEIGHTS = """\
    total = scores[mine].sum() if renormalize else 1
    due = scores[mine] / total * {scale}
    bound = (error[mine].sum() + 2**-24) / total * due if renormalize else 0
    bound = 2 * (bound + error[mine] / total * {scale})
    assert weights[t].isfinite().all() and not ((weights[t] - due).abs() > bound).any(), (
        f"row {{t}} has the weights {{weights[t].tolist()}}, not {{due.tolist()}}"
    )
"""


def assertions(args: Args, scoring: str) -> str:
    softmax, biased = scoring == "softmax", "bias" in args
    spread = "row.max() - row + row.max().abs()" if softmax else "row.abs()"
    choice = _CHOICE.format(
        scores="row.softmax(0)" if softmax else "row.sigmoid()",
        roundings=f"3 * ({spread}) + 8" + " + len(row)" * softmax,
        floor="2**-125" if softmax else "2**-23",
        bias=" + bias" * biased,
        blur="error" + " + ranks.abs() * 2**-24" * biased,
    )
    weights = _WEIGHTS.format(scale="scale" if "scale" in args else 1)
    return choice + (_GROUPED if "groups" in args else _UNGROUPED) + weights
