"""What the two routers' records share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Shape
from kernelfuzz._core.picture import Picture, error_map, ranking
from kernelfuzz._inputs.experts import Experts, experts
from kernelfuzz._inputs.scores import by_interest, simpler_scores
from kernelfuzz._inputs.sizes import ROWS
from kernelfuzz.oracles import _routing as oracle
from kernelfuzz.oracles import _scoring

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


LEEWAY = "the tie rule, or rounding"


def difference(args: Args, one: Any, other: Any) -> str | None:
    """Nothing, if the same experts only weigh differently."""
    (ids, order), (others, other_order) = one[1].long().sort(), other[1].long().sort()
    sound = ~args["logits"].isnan().any(1)
    if (ids != others)[sound].any():
        return "the tie rule, among experts that rank alike in fp32"
    if torch.equal(one[0].gather(1, order), other[0].gather(1, other_order)):
        return "order" if (one[1] != other[1])[sound].any() else "the experts of NaN rows"
    return None if torch.equal(one[1].long(), other[1].long()) else "order, and rounding"


def picture(args: Args, output: Any, scoring: str, fault: Fault) -> Picture:
    row = fault.row or 0
    (routing,) = oracle.routings({**args, "logits": args["logits"][row : row + 1]}, scoring)
    weights, ids = output[0][row : row + 1], output[1][row : row + 1].long()
    if "weight" in fault.cause:
        due = _scoring.weights(
            routing.scores.gather(ids), args["renormalize"], args.get("scale", 1)
        )
        everywhere = torch.ones_like(ids, dtype=torch.bool)
        return error_map(weights, (due.low + due.high) / 2, (due.high - due.low) / 2, everywhere)
    ranks = ((routing.ranks.low + routing.ranks.high) / 2)[0].float()
    chosen = torch.isin(torch.arange(len(ranks), device=ids.device), ids)
    what = f"The experts of row {row} by score{' and bias' * ('bias' in args)}"
    if routing.groups > 1:
        kept = oracle.group_ranks(routing).high[0].topk(routing.top_groups).indices
        group = torch.arange(len(ranks), device=ids.device) // (len(ranks) // routing.groups)
        ranks = ranks.masked_fill(~torch.isin(group, kept), -torch.inf)
        what += ", with -inf outside the best groups"
    return ranking(what, ranks, chosen, args["k"], args["k"])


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
_ORDER = """\
    rising = (ranks - blur)[mine] > (ranks + blur)[mine].cummin(0)[0]
    assert not rising.any(), f"row {t} gives the ranks {ranks[mine].tolist()}, out of order"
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


def assertions(args: Args, contract: oracle.RouterContract, scoring: str) -> str:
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
    order = _ORDER if contract.order == "by_score" else ""
    return choice + (_GROUPED if "groups" in args else _UNGROUPED) + order + weights
