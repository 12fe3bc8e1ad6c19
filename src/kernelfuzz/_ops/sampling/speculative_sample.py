"""The record of `speculative_sample`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Corner, Operation, Shape, along, take
from kernelfuzz._core.picture import Picture
from kernelfuzz._inputs import studied
from kernelfuzz._inputs.corners import in_turn, study
from kernelfuzz._inputs.rows import LOGIT_EDITS, SEEDS, Row, assignment, rows
from kernelfuzz._inputs.sizes import FEW_ROWS, SOME_ROWS, TINY_WIDTHS, WIDTHS, size
from kernelfuzz._ops.sampling._draws import draws_picture
from kernelfuzz.oracles import speculative_sample as oracle

ARGUMENTS = (
    Argument(name="draft_probs", axes=("B", "n", "V"), types=(torch.float32,)),
    Argument(name="draft_ids", axes=("B", "n"), types=(torch.int32,)),
    Argument(name="target_probs", axes=("B", "n+1", "V"), types=(torch.float32,)),
    Argument(name="seed", types=(int,)),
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


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    steps: list[tuple[Row, str]]  # a target row and its draft's kind
    rarest: float  # if not 0, drafts are the least likely tokens that have this probability
    seed: int

    def expand(self, device: torch.device) -> Args:
        batch, steps, width = (self.shape[axis] for axis in ("B", "n", "V"))
        rng = np.random.default_rng(self.seed)
        targets, drafts = [], []
        for row, kind in self.steps:
            logits = row.values(width, (2, 8)).astype(np.float64)
            targets.append(_normalised(np.exp(logits - logits.max())))
            weights = _normalised(_DRAFTS[kind](rng, targets[-1]))
            weights[targets[-1].argmin()] += 2 * self.rarest
            drafts.append(_normalised(weights))
        which = assignment(len(targets), batch * (steps + 1), self.seed).view(batch, steps + 1)
        draft, target = (torch.from_numpy(np.stack(p)).float() for p in (drafts, targets))
        # On the CPU and by distinct row, so that the ids are the same on every device.
        pool = oracle.draw_drafts(draft[None], 16, self.seed)
        if self.rarest:
            pool[::2] = draft.masked_fill(draft < self.rarest, 2).argmin(1)
        turn = torch.arange(batch * steps).view(batch, steps) % len(pool)
        return {
            "draft_probs": draft.to(device)[which[:, :-1].to(device)],
            "draft_ids": pool[turn, which[:, :-1]].to(device),
            "target_probs": target.to(device)[which.to(device)],
            "seed": self.seed,
        }

    def families(self) -> Iterator[str]:
        for row, kind in self.steps[: self.shape["B"] * (self.shape["n"] + 1)]:
            yield from (*row.families(), f"draft: {kind}")
        yield f"draft tokens: {'unlikely' if self.rarest else 'drawn'}"


def shapes(contract: oracle.ChainContract) -> st.SearchStrategy[Shape]:
    return st.fixed_dictionaries(
        {
            "B": size(contract, "B", (1,), (1,), FEW_ROWS, (*SOME_ROWS, 65, 133)),
            "n": size(contract, "n", (1, 1, 2, 2, 3, 4, 5, 6, 8, 9, 16)),
            "V": size(contract, "V", TINY_WIDTHS[1:], TINY_WIDTHS[1:], *WIDTHS),
        }
    )


def corners(contract: oracle.ChainContract) -> Iterator[Corner]:
    chains = partial(study, shapes(contract), contract)
    return in_turn(
        chains("acceptance", {"B": [1], "n": [2], "V": (32000, 50257, 128256)}, effort=4),
        chains("accidents", {"B": [studied.UNLIKE_ROWS], "n": [1, 2], "V": studied.NARROW}),
        chains("bias", {"B": [1], "n": [1, 2], "V": studied.MODEST}, effort=4),
        chains("accidents", {"B": [1], "n": [1, 2], "V": studied.RAGGED}),
    )


def recipes(shape: Shape, contract: oracle.ChainContract) -> st.SearchStrategy[Recipe]:
    aim, kinds = shape.get("study"), st.sampled_from(list(_DRAFTS))
    if aim == "acceptance":  # every draft has to pass
        steps = st.tuples(studied.FLAT, st.just("equal")).map(lambda step: [step])
    elif aim == "accidents":
        # The ends of a uniform show where a draft has to pass, and where it has to fail.
        mix = (st.just("equal"), st.just("equal"), st.just("greedy and wrong"), kinds) * 3
        steps = st.tuples(*(st.tuples(studied.TRAPPED, k) for k in mix)).flatmap(st.permutations)
    else:
        row = studied.DECISIVE if aim else studied.DECISIVE | rows(LOGIT_EDITS)
        steps = st.lists(st.tuples(row, kinds), min_size=2, max_size=6)
        # Only if most drafts pass are the late steps ever reached.
        likely = st.tuples(row, st.sampled_from(("equal", "very close", "close")))
        steps |= st.lists(likely, min_size=2, max_size=3)
    # A target answers for no event that is rarer than its noise can resolve.
    rarest = (0.0,) if aim else (0.0, 0.0, 2.0 ** (4 - max(contract.noise_bits, 16)))
    return st.builds(Recipe, st.just(shape), steps, st.sampled_from(rarest), SEEDS)


def cut_steps(args: Args, index: torch.Tensor) -> Iterator[Args]:
    with_bonus = torch.cat([index, index[-1:] + 1])
    yield take(ARGUMENTS, take(ARGUMENTS, args, "n", index), "n+1", with_bonus)


def cut_tokens(args: Args, index: torch.Tensor) -> Iterator[Args]:
    cut = take(ARGUMENTS, args, "V", index)
    # A row that lost all of its mass becomes uniform.
    draft, target = (
        torch.where(probs.sum(2, keepdim=True) > 0, probs, 1).double()
        for probs in (cut["draft_probs"], cut["target_probs"])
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


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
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


def assertions(args: Args, contract: oracle.ChainContract) -> str:
    return """\
B, n, V = draft_probs.shape
broken = (out[:, 0] < 0) | ((out < -1) | (out >= V)).any(1)
chance = target_probs.gather(2, out.clamp(0, V - 1)[..., None].long())[..., 0]
broken |= ((out >= 0) & (chance == 0)).any(1)
assert not broken.any(), f"rows {broken.nonzero().flatten().tolist()} give {out[broken].tolist()}"


def check_redraws(drafts, targets, out):
    gains = targets[:, :-1].double() - drafts
    tokens = out[:, :-1].clamp(0, V - 1)[..., None].long()
    lost = (gains + 4e-5 * targets[:, :-1]).gather(2, tokens)[..., 0] < 0
    lost &= (out[:, :-1] >= 0) & (out[:, 1:] < 0) & (gains.relu().sum(2) > 1e-4)
    assert not lost.any(), f"redraws a token that has no residual: {out[lost.any(1)][0]}"


check_redraws(draft_probs, target_probs, out)
copies = max(1, min(2**15 // B, 2**22 // target_probs.numel()))
drafts, targets = draft_probs.repeat(copies, 1, 1), target_probs.repeat(copies, 1, 1)
outs, due, refused = [], 0, 0
for i in range(64):
    torch.manual_seed(2**31 + i)
    ids = torch.multinomial(drafts.view(-1, V), 1).view(-1, n).int()
    outs.append(call(draft_probs=drafts, draft_ids=ids, target_probs=targets, seed=seed + i))
    assert ((outs[-1][:, :-1] == ids) | (outs[-1][:, 1:] == -1)).all(), "goes on after a rejection"
    check_redraws(drafts, targets, outs[-1])
    gain = (targets[:, :-1] - drafts).gather(2, ids[..., None].long())[..., 0]
    sure = (gain >= 0) & (outs[-1][:, :-1] >= 0)
    due, refused = due + sure.sum(), refused + (sure & (outs[-1][:, 1:] < 0)).sum()
assert refused <= 10 + due * 1e-4, f"rejects {refused} of {due} drafts that have to pass"
outs = torch.stack(outs).view(-1, B, n + 1).long()
assert outs[..., 0].min() >= 0 and outs.min() >= -1 and outs.max() < V, "a token is out of range"
for row in range(min(B, 64)):
    for step in range(n + 1):
        emitted, rate = outs[:, row, step], target_probs[row, step].double()
        seen = emitted[emitted >= 0].bincount(minlength=V)
        assert not seen[rate == 0].any(), f"row {row}, step {step}: an impossible token"
        due = rate * seen.sum()
        assert ((seen - due).abs() <= 7 * due.sqrt() + 20).all(), f"step {step}: {seen} for {due}"
        if step < n:
            passed = (outs[:, row, step + 1] >= 0).sum()
            due = torch.minimum(rate, draft_probs[row, step]).sum() * seen.sum()
            assert (passed - due).abs() <= 7 * due.sqrt() + 20, f"{passed} drafts pass, not {due}"
"""


def picture(
    args: Args, outputs: Sequence[torch.Tensor], contract: oracle.ChainContract, fault: Fault
) -> Picture | None:
    if fault.kind == "invalid":
        return None
    batch, slots = args["target_probs"].shape[:2]
    draws = [oracle.as_draws(output.long().view(-1, slots), batch) for output in outputs]
    rows = list(range(fault.row or 0, draws[0].shape[1], batch))
    return draws_picture(draws, oracle.law(args, contract), rows, fault)


OPERATION = Operation(
    name="speculative_sample",
    summary="chain rejection sampling of draft tokens",
    arguments=ARGUMENTS,
    contract=oracle.ChainContract,
    shapes=shapes,
    recipes=recipes,
    corners=corners,
    work=lambda shape: shape["B"] * (2 * shape["n"] + 1) * shape["V"],
    check=oracle.check,
    judge=oracle.judge,
    study=oracle.study,
    restage=oracle.restage,
    reseed=lambda args, number: {**args, "seed": number},
    separable=lambda args: False,
    cuts={
        "B": along(ARGUMENTS, "B"),
        "n": cut_steps,
        "V": cut_tokens,
    },
    standouts=standouts,
    simpler=simpler,
    assertions=assertions,
    picture=picture,
    leeway="random draws",
)
