"""The inputs that are decisive for a speculative sampler."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import distributions
from kernelfuzz._inputs.choices import choose, note, pick, some
from kernelfuzz._inputs.distributions import MODEST, NARROW, RAGGED, UNLIKE_ROWS, LongTest
from kernelfuzz._inputs.rows import LOGIT_EDITS, Row, assignment, draw_row
from kernelfuzz.oracles import speculative_sample as oracle
from kernelfuzz.oracles._chains import RATIO_ERROR, Chains

_LONG_TESTS = (
    LongTest("acceptance", {"B": [1], "n": [2], "V": (32000, 50257, 128256)}, effort=4),
    LongTest("rare draws", {"B": [UNLIKE_ROWS], "n": [1, 2], "V": NARROW}),
    LongTest("bias", {"B": [1], "n": [1, 2], "V": MODEST}, effort=4),
    LongTest("rare draws", {"B": [1], "n": [1, 2], "V": RAGGED}),
)


def shapes(rng: Generator, shape: Shape, contract: oracle.ChainContract, turn: int | None) -> Shape:
    shape = distributions.in_turn(rng, shape, contract, turn, _LONG_TESTS)
    # Uniforms would replace the noise whose rare draws are looked for.
    return shape | {"uniforms": None} if shape.get("test") == "rare draws" else shape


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
    forced = shape["uniforms"] and rng.random() < 0.5  # given uniforms make rare draws common
    for row, kind in _steps(rng, shape.get("test", "rare draws" if forced else None)):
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
    args = {
        "draft_probs": draft.to(device)[which[:, :-1].to(device)],
        "draft_ids": pool[turn, which[:, :-1]],
        "target_probs": target.to(device)[which.to(device)],
    }
    if contract.negative_ids and "test" not in shape and rng.random() < 1 / 2:
        note("drafts", "padded")
        args["draft_ids"][_padding(rng, batch, steps)] = -1
    if contract.nan_rows and "test" not in shape and rng.random() < 1 / 4:
        _spoil(rng, args)
    if shape["uniforms"]:
        return {**args, "uniforms": _uniforms(rng, args, contract.noise_bits)}
    return args


def _padding(rng: Generator, batch: int, steps: int) -> torch.Tensor:
    """[B, n]: the steps after each chain's last draft token. Some chains have none, some all."""
    lengths = rng.choice([0, 1, steps - 1, steps, *rng.integers(steps, size=2)], batch)
    return torch.from_numpy(np.arange(steps) >= lengths[:, None])


def _spoil(rng: Generator, args: Args) -> None:
    """Puts NaN in some chains: in all of their steps or in one, and in whole rows or in parts."""
    names = pick(rng, (["target_probs"], ["draft_probs"], ["draft_probs", "target_probs"]))
    note("NaN", " and ".join(names))
    batch, _, width = args["draft_probs"].shape
    spoilt = rng.permutation(batch)[: pick(rng, (1, 1, max(batch // 2, 1)))]
    for probs in (args[name] for name in names):
        steps = probs.shape[1]
        some_steps = pick(rng, ([*range(steps)], [0], [steps - 1], [int(rng.integers(steps))]))
        tokens = rng.permutation(width)[: pick(rng, (width, width, width // 2 + 1, 1))]
        index = np.ix_(spoilt, np.array(some_steps), tokens)
        probs[tuple(torch.from_numpy(part).to(probs.device) for part in index)] = torch.nan


def _uniforms(rng: Generator, args: Args, noise_bits: int) -> np.ndarray:
    """They are the ends of [0, 1), or lie beside target / draft. fp32 holds each of them."""
    ids = args["draft_ids"].to(args["draft_probs"].device)
    exact = Chains.of({**args, "draft_ids": ids}, noise_bits).ratios(ids)
    ratio = np.pad(exact.nan_to_num(0).clamp(max=1).cpu().numpy(), ((0, 0), (0, 1)))
    batch, slots = ratio.shape
    gap = 3 * RATIO_ERROR * ratio + 2.0 ** (2 - noise_bits)
    below, ends = (ratio - gap).clip(min=0), rng.choice(distributions.UNIFORMS, ratio.shape)
    decisive = np.choose(rng.integers(5, size=ratio.shape), [below, ratio, ratio + gap, ends, ends])
    decisive[:, -1] = ends[:, -1]
    # Up to some step, each draft passes if it can, or else the late ones would never be reached.
    early = np.arange(slots) < rng.integers(slots, size=(batch, 1))
    passing = below * rng.integers(2, size=ratio.shape)
    return np.where(early, passing, decisive).clip(0, 1 - 2**-24).astype(np.float32)
