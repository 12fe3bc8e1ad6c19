"""The description of `speculative_sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kernelfuzz._core import roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs.sizes import FEW_ROWS, SOME_ROWS, TINY_WIDTHS, WIDTHS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.sampling._chain_inputs import chains, shapes
from kernelfuzz._ops.sampling._draws import acceptance_picture, draws_picture
from kernelfuzz._ops.sampling._scripts import chain_script
from kernelfuzz.oracles import speculative_sample as oracle
from kernelfuzz.oracles._chains import Chains, sound_chains
from kernelfuzz.oracles.formats import INDICES


def fewer_tokens(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    kept = keep(args, index)
    yield _from_weights(kept, kept["draft_probs"].double(), kept["target_probs"].double())


def _from_weights(args: Args, draft: torch.Tensor, target: torch.Tensor) -> Args:
    # A row that lost all of its mass becomes uniform.
    draft, target = (w.masked_fill(w.sum(2, keepdim=True) == 0, 1) for w in (draft, target))
    draft, target = ((w / w.nansum(2, keepdim=True)).float() for w in (draft, target))
    ids = args["draft_ids"]
    stays = ids < 0
    if "uniforms" in args:  # each was chosen for its draft token
        stays |= draft.gather(2, ids.clamp(min=0)[..., None].long())[..., 0] > 0
    ids = ids.where(stays, draft.argmax(2).int())
    return {**args, "draft_probs": draft, "draft_ids": ids, "target_probs": target}


def likeliest(args: Args, axis: str) -> Iterator[torch.Tensor]:
    if axis == "V":
        both = torch.cat([args["draft_probs"], args["target_probs"]], 1)
        yield both.nan_to_num(1).sum((0, 1)).argsort(descending=True, stable=True)


def simpler(args: Args) -> Iterator[Args]:
    for parts in (1, 2, 4, 10):  # probabilities in whole halves, quarters, tenths
        coarse = (
            (args[name].double().cumsum(2) * parts)
            .round()
            .diff(dim=2, prepend=args[name][..., :1] * 0)
            for name in ("draft_probs", "target_probs")
        )
        yield _from_weights(args, *coarse)


def canonical(args: Args, out: torch.Tensor) -> Outputs:
    return {"out": out.where(sound_chains(args)[:, None], 0)}


def picture(
    args: Args, calls: Sequence[Outputs], contract: oracle.ChainContract, fault: Fault
) -> Picture | None:
    if fault.kind == "invalid":
        return None
    batch, judged = len(args["target_probs"]), Chains.of(args, contract.noise_bits)
    if "uniforms" in args and fault.kind == "wrong" and not fault.call:
        misjudged = acceptance_picture(judged, args, calls[0]["out"], fault.row or 0)
        if misjudged:
            return misjudged
    draws = [oracle.as_draws(call["out"].long(), batch) for call in calls]
    rows = list(range(fault.row or 0, draws[0].shape[1], batch))
    drawn = draws_picture(draws, oracle.law(judged), rows, fault)
    # A few counts that are all as expected say nothing about a chain that breaks a rule.
    telling = fault.kind == "distribution" or any(bar.state != "good" for bar in drawn.bars)
    return drawn if telling else None


operation(
    "speculative_sample",
    summary="chain rejection sampling of draft tokens",
    arguments={
        "draft_probs": tensor("B", "n", "V"),
        "draft_ids": tensor("B", "n", role=roles.Index("V", skip=-1)),
        "target_probs": tensor("B", "n+1", "V"),
        "seed": scalar(int, role=roles.Seed()),
        "uniforms": replace(
            tensor("B", "n+1", dtypes=[torch.float64], keyword=True), added_later=True
        ),
    },
    outputs={"out": tensor("B", "n+1", dtypes=INDICES)},
    contract=oracle.ChainContract,
    legal=oracle.check,
    verdict=Verdict(
        oracle.judge,
        repeated=oracle.test_distribution,
        restage=oracle.restage,
        canonical=canonical,
        script=chain_script,
        picture=picture,
        leeway="random draws",
    ),
    inputs=[chains],
    shared_inputs=False,
    sizes={
        "B": ((1,), (1,), FEW_ROWS, (*SOME_ROWS, 65, 133)),
        "n": [(1, 1, 2, 2, 3, 4, 5, 6, 8, 9, 16)],
        "V": (TINY_WIDTHS[1:], TINY_WIDTHS[1:], *WIDTHS),
    },
    shapes=shapes,
    shrink={"V": fewer_tokens},
    priorities=likeliest,
    simpler=simpler,
)
