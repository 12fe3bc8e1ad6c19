"""The description of `speculative_sample`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs import distributions
from kernelfuzz._inputs.choices import choose, note, pick, some
from kernelfuzz._inputs.distributions import MODEST, NARROW, RAGGED, UNLIKE_ROWS, LongTest
from kernelfuzz._inputs.rows import LOGIT_EDITS, Row, assignment, draw_row
from kernelfuzz._inputs.sizes import FEW_ROWS, SOME_ROWS, TINY_WIDTHS, WIDTHS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.sampling._draws import draws_picture
from kernelfuzz._ops.sampling._scripts import CHAIN_SCRIPT
from kernelfuzz.oracles import speculative_sample as oracle
from kernelfuzz.oracles.formats import INDICES

_LONG_TESTS = (
    LongTest("acceptance", {"B": [1], "n": [2], "V": (32000, 50257, 128256)}, effort=4),
    LongTest("rare draws", {"B": [UNLIKE_ROWS], "n": [1, 2], "V": NARROW}),
    LongTest("bias", {"B": [1], "n": [1, 2], "V": MODEST}, effort=4),
    LongTest("rare draws", {"B": [1], "n": [1, 2], "V": RAGGED}),
)


def _normalised(weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights / weights.sum())


def _one_hot(target: np.ndarray, token: np.integer) -> np.ndarray:
    return np.asarray(np.arange(len(target)) == token, dtype=float)


# Each makes a draft's weights from the target's probabilities.
_DRAFTS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "close": lambda rng, t: t * np.exp(0.5 * rng.standard_normal(len(t))),
    "very close": lambda rng, t: t * np.exp(1e-3 * rng.standard_normal(len(t))),
    "equal": lambda rng, t: t,
    "sharper": lambda rng, t: t**2,
    "flatter": lambda rng, t: t**0.5,
    "uniform": lambda rng, t: np.ones_like(t),
    "unrelated": lambda rng, t: rng.permutation(t),
    "greedy": lambda rng, t: _one_hot(t, t.argmax()),
    "greedy and wrong": lambda rng, t: _one_hot(t, t.argmin()),
    "nearly greedy": lambda rng, t: _one_hot(t, rng.integers(len(t))) + rng.permutation(t) / 64,
    "truncated": lambda rng, t: t * (t >= np.median(t)),
}


def _steps(rng: Generator, test: str | None) -> list[tuple[Row, str]]:
    """Target rows, each with the kind of its draft."""
    if test == "acceptance":  # every draft has to pass
        return [(distributions.flat(rng), "equal")]
    if test == "rare draws":
        # The ends of a uniform show where a draft has to pass, and where it has to fail.
        kinds = [*("equal", "equal", "greedy and wrong") * 3, *rng.choice([*_DRAFTS], 3)]
        return [(distributions.trapped(rng), str(kind)) for kind in rng.permutation(kinds)]

    def row() -> Row:
        decisive = test or rng.random() < 0.5
        return distributions.decisive(rng) if decisive else draw_row(rng, LOGIT_EDITS)

    if rng.random() < 0.5:  # only if most drafts pass are the late steps ever reached
        return [(row(), pick(rng, ("equal", "very close", "close"))) for _ in some(rng, 3, 2)]
    return [(row(), pick(rng, [*_DRAFTS])) for _ in some(rng, 6, 2)]


def chains(
    rng: Generator, shape: Shape, contract: oracle.ChainContract, device: torch.device
) -> Args:
    batch, steps, width = (shape[axis] for axis in ("B", "n", "V"))
    # In some cases, drafts are the least likely tokens that still have this probability. A target
    # answers for no event that is rarer than its noise can resolve.
    unlikely = "test" not in shape and choose(rng, "drafts", ("drawn", "drawn", "rare")) == "rare"
    rarest = unlikely * 2.0 ** (4 - max(contract.noise_bits, 16))
    targets, drafts = [], []
    for row, kind in _steps(rng, shape.get("test")):
        note("draft", kind)
        logits = row.values(width, (2, 8)).astype(np.float64)
        targets.append(_normalised(np.exp(logits - logits.max())))
        weights = _normalised(_DRAFTS[kind](rng, targets[-1]))
        weights[targets[-1].argmin()] += 2 * rarest
        drafts.append(_normalised(weights))
    which = assignment(rng, len(targets), batch * (steps + 1)).view(batch, steps + 1)
    draft, target = (torch.from_numpy(np.stack(p)).float() for p in (drafts, targets))
    # On the CPU and by distinct row, so that the ids are the same on every device.
    pool = oracle.draw_drafts(draft[None], 16, int(rng.integers(2**30)))
    if rarest:
        pool[::2] = draft.masked_fill(draft < rarest, 2).argmin(1)
    turn = torch.arange(batch * steps).view(batch, steps) % len(pool)
    return {
        "draft_probs": draft.to(device)[which[:, :-1].to(device)],
        "draft_ids": pool[turn, which[:, :-1]],
        "target_probs": target.to(device)[which.to(device)],
    }


def fewer_tokens(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    kept = keep(args, index)
    # A row that lost all of its mass becomes uniform.
    draft, target = (
        torch.where(probs.sum(2, keepdim=True) > 0, probs, 1).double()
        for probs in (kept["draft_probs"], kept["target_probs"])
    )
    yield _from_weights(args, draft, target)


def _from_weights(args: Args, draft: torch.Tensor, target: torch.Tensor) -> Args:
    draft, target = ((w / w.sum(2, keepdim=True)).float() for w in (draft, target))
    return {
        **args,
        "draft_probs": draft,
        "draft_ids": draft.argmax(2).int(),
        "target_probs": target,
    }


def likeliest(args: Args, axis: str) -> Iterator[torch.Tensor]:
    if axis == "V":
        both = torch.cat([args["draft_probs"], args["target_probs"]], 1)
        yield both.sum((0, 1)).argsort(descending=True, stable=True)


def simpler(args: Args) -> Iterator[Args]:
    for parts in (1, 2, 4, 10):  # probabilities in whole halves, quarters, tenths
        coarse = (
            (args[name].double().cumsum(2) * parts)
            .round()
            .diff(dim=2, prepend=args[name][..., :1] * 0)
            for name in ("draft_probs", "target_probs")
        )
        yield _from_weights(args, *coarse)


def picture(
    args: Args, calls: Sequence[Outputs], contract: oracle.ChainContract, fault: Fault
) -> Picture | None:
    if fault.kind == "invalid":
        return None
    batch = len(args["target_probs"])
    draws = [oracle.as_draws(call["out"].long(), batch) for call in calls]
    rows = list(range(fault.row or 0, draws[0].shape[1], batch))
    drawn = draws_picture(draws, oracle.law(args, contract), rows, fault)
    # A few counts that are all as expected say nothing about a chain that breaks a rule.
    telling = fault.kind == "distribution" or any(bar.state != "good" for bar in drawn.bars)
    return drawn if telling else None


operation(
    "speculative_sample",
    summary="chain rejection sampling of draft tokens",
    arguments={
        "draft_probs": tensor("B", "n", "V", least=0),
        "draft_ids": tensor("B", "n", role=roles.Index("V")),
        "target_probs": tensor("B", "n+1", "V", least=0),
        "seed": scalar(int, role=roles.Seed()),
    },
    outputs={"out": tensor("B", "n+1", dtypes=INDICES)},
    contract=oracle.ChainContract,
    legal=oracle.check,
    verdict=Verdict(
        oracle.judge,
        repeated=oracle.test_distribution,
        restage=oracle.restage,
        script=lambda: CHAIN_SCRIPT,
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
    shapes=partial(distributions.in_turn, tests=_LONG_TESTS),
    shrink={"V": fewer_tokens},
    priorities=likeliest,
    simpler=simpler,
)
