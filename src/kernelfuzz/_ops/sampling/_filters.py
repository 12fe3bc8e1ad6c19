"""What masking and sampling share: their first arguments, and how those shrink."""

from collections.abc import Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import some
from kernelfuzz._inputs.filters import prefix_mass
from kernelfuzz._inputs.scores import by_interest, simpler_scores
from kernelfuzz._ops.arguments import tensor
from kernelfuzz.oracles.formats import FLOATS

ARGUMENTS = {
    "logits": tensor("B", "V", dtypes=FLOATS, overwritten=True),
    "k": tensor("B", dtypes=[torch.int32], optional=True),
    "p": tensor("B", least=0, most=1, optional=True),
}


def distinct_rows(rng: Generator, shape: Shape) -> range:
    most = 8 if shape["V"] <= 2**14 else 3  # a wide row takes milliseconds to make
    return some(rng, min(shape["B"], most))


def fewer_tokens(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """With k and p as they are, and then moved so that the cutoff stays between the same tokens."""
    kept = dict(keep(args, index))
    logits, k, p = args["logits"].float(), args["k"], args["p"]
    if k is not None:
        kept["k"] = k.clamp(max=len(index))
    yield kept
    if len(logits) == 0 or logits.isnan().any() or not kept["logits"].isfinite().any(1).all():
        return
    rank = logits.argsort(dim=1, descending=True, stable=True).argsort(1)[:, index]
    moved = dict(kept)
    if k is not None:
        moved["k"] = (rank < k[:, None]).sum(1).clamp(min=1).int()
    if p is not None:
        moved["p"] = p.clone()
        for row in ((p > 0) & (p < 1)).nonzero().flatten().tolist():
            left = 0 if k is None else int(moved["k"][row])
            mass = prefix_mass(kept["logits"][row].float().numpy(), left or len(index))
            nucleus = int((rank[row] < _nucleus(args, row)).sum().clamp(1, len(mass) - 1))
            moved["p"][row] = (mass[nucleus - 1] + mass[nucleus]) / 2
    yield moved


def _nucleus(args: Args, row: int) -> int:
    logits, k, p = args["logits"][row].float(), args["k"], args["p"]
    left = len(logits) if k is None else int(k[row])
    if p is None or p[row] == 1:
        return left
    return max(int(prefix_mass(logits.numpy(), left).searchsorted(float(p[row]))), 1)


def priorities(args: Args, axis: str, row: int) -> Iterator[torch.Tensor]:
    if axis == "V" and len(args["logits"]) and not args["logits"][row].isnan().any():
        yield from by_interest(args["logits"][row], _nucleus(args, row))


def simpler(args: Args) -> Iterator[Args]:
    logits, k, p = args["logits"], args["k"], args["p"]
    for simple in simpler_scores(logits):
        yield {**args, "logits": simple}
    if p is not None:
        for value in (0.5, 0.9, 0.1):
            yield {**args, "p": torch.full_like(p, value)}
    if k is not None:
        for smaller in (torch.ones_like(k), torch.full_like(k, 2), (k + 1) // 2, k - 1):
            yield {**args, "k": smaller}
