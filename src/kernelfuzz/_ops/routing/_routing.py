"""What the two routers' descriptions share."""

from collections.abc import Iterator

import torch

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.picture import Picture, error_map, ranking
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs.scores import by_interest, simpler_scores
from kernelfuzz._inputs.sizes import ROWS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.routing._script import script
from kernelfuzz.oracles import _routing as oracle
from kernelfuzz.oracles.formats import FLOATS, INDICES

LOGITS = tensor("T", "E", dtypes=FLOATS)
RENORMALIZE = scalar(bool, (False, True))
OUTPUTS = {"weights": tensor("T", "k"), "ids": tensor("T", "k", dtypes=INDICES)}

# Whole prefill batches, past the limits of a grid's axis and of aiter's first kernel.
TOKENS = (*ROWS, (8193, 16385, 32769, 64449, 65536, 65537, 160000))
TOP_K = (1, 2, 2, 3, 4, 6, 8, 8, 10, 16, 22, 32)
SCALES = (1.0, 2.5, 2.5, 0.5, 2.827, 16.0)


def priorities(args: Args, axis: str, row: int) -> Iterator[torch.Tensor]:
    if axis == "E" and len(args["logits"]):
        logits = args["logits"][row].float().nan_to_num(0, neginf=-torch.inf)
        if "bias" in args:
            yield from by_interest(logits.sigmoid() + args["bias"], args["k"])
        yield from by_interest(logits, args["k"])


def simpler(args: Args) -> Iterator[Args]:
    return ({**args, "logits": logits} for logits in simpler_scores(args["logits"]))


def verdict(judge: Callback) -> Verdict:
    return Verdict(
        judge,
        canonical=_canonical,
        script=script,
        picture=_picture,
        leeway="the tie rule, or rounding",
        difference=_difference,
    )


def _canonical(
    logits: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, contract: oracle.RouterContract
) -> Outputs:
    weights = weights.masked_fill(logits.isnan().any(1, keepdim=True), 0)
    if contract.order == "any":
        ids, order = ids.sort()
        weights = weights.gather(1, order)
    return {"weights": weights, "ids": ids}


def _difference(logits: torch.Tensor, one: Outputs, other: Outputs) -> str | None:
    """Nothing, if the same experts only weigh differently."""
    (ids, order), (others, other_order) = one["ids"].long().sort(), other["ids"].long().sort()
    sound, moved = ~logits.isnan().any(1), one["ids"] != other["ids"]
    if (ids != others)[sound].any():
        return "the tie rule, among experts that rank alike in fp32"
    if torch.equal(one["weights"].gather(1, order), other["weights"].gather(1, other_order)):
        return "order" if moved[sound].any() else "the experts of NaN rows"
    return "order, and rounding" if moved.any() else None


def _picture(
    args: Args,
    weights: torch.Tensor,
    ids: torch.Tensor,
    contract: oracle.RouterContract,
    fault: Fault,
) -> Picture:
    row = fault.row or 0
    (routing,) = oracle.routings({**args, "logits": args["logits"][row : row + 1]}, contract)
    weights, ids = weights[row : row + 1], ids[row : row + 1].long()
    if "weight" in fault.cause:
        due = oracle.due_weights(args, routing, ids, contract)
        middle, bound = (due.low + due.high) / 2, (due.high - due.low) / 2
        return error_map(weights, middle, bound, torch.ones_like(ids).bool(), name="weights")
    ranks = ((routing.ranks.low + routing.ranks.high) / 2)[0].float()
    chosen = torch.isin(torch.arange(len(ranks), device=ids.device), ids)
    what = f"The experts of row {row} by score{' and bias' * ('bias' in args)}"
    if routing.groups > 1:
        kept = oracle.group_ranks(routing).high[0].topk(routing.top_groups).indices
        group = torch.arange(len(ranks), device=ids.device) // (len(ranks) // routing.groups)
        ranks = ranks.masked_fill(~torch.isin(group, kept), -torch.inf)
        what += ", with -inf outside the best groups"
    return ranking(what, ranks, chosen, args["k"], args["k"])
