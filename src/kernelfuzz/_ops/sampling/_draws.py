"""The picture of a sampler's fault."""

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.picture import Mark, Picture, State, frequencies
from kernelfuzz.oracles._chains import Chains
from kernelfuzz.oracles._law import Law

_CALLS, _COPIES = 6, 24


def draws_picture(draws: list[torch.Tensor], law: Law, rows: list[int], fault: Fault) -> Picture:
    """`draws` are each call's [copies, R] tokens, -1 for none. It shows the worst of `rows`."""
    if "independent" in fault.cause:
        return _side_by_side([tokens[:, rows[0]] for tokens in draws])
    tokens, possible = torch.cat(draws), law.sure + law.optional > 0
    lows, highs = law.bounds(law.sure, law.optional, possible)
    width = possible.shape[1]

    def counted(row: int) -> torch.Tensor:
        drawn = tokens[:, row]
        return drawn[(drawn >= 0) & (drawn < width)].bincount(minlength=width)

    def oddity(row: int) -> float:
        counts = counted(row)
        due = counts.clamp(lows[row] * counts.sum(), highs[row] * counts.sum())
        return float(((counts - due).abs() / (due + 1e-9).sqrt()).max())

    row = max(rows, key=oddity)
    what = law.describe(row).capitalize()
    return frequencies(what, counted(row), lows[row], highs[row] * possible[row])


def _side_by_side(draws: list[torch.Tensor]) -> Picture:
    calls = [tokens[:_COPIES].tolist() for tokens in draws[-_CALLS:]]

    def cell(call: int, copy: int) -> Mark:
        above = calls[call - 1] if call else []
        neighbours = calls[call][copy - 1 : copy] + above[copy : copy + 1]
        return Mark("bad" if calls[call][copy] in neighbours else "good", str(calls[call][copy]))

    return Picture(
        "Tokens drawn for copies of one row (across) under successive seeds (down). "
        "Independent draws form no runs, columns or diagonals.",
        {"bad": "repeats the token to its left or above it", "good": "does not"},
        cells=[[cell(call, copy) for copy in range(len(row))] for call, row in enumerate(calls)],
        rows=[f"call {number + 1}" for number in range(len(calls))],
    )


def acceptance_picture(chains: Chains, args: Args, out: torch.Tensor, row: int) -> Picture | None:
    """Each draft token of a chain beside its uniform, if one was judged against it."""
    rejected, accepted = chains.misjudged(args, out)
    wrong = (rejected | accepted)[row]
    if not wrong.any():
        return None
    ids, ratios = args["draft_ids"][row], chains.ratios(args["draft_ids"])[row]
    steps = range(int(wrong.nonzero()[0]) + 1)

    def verdict(step: int) -> Mark:
        state: State = "bad" if wrong[step] else "good"
        return Mark(state, "yes" if out[row, step + 1] >= 0 else "no")

    numbers = [
        [Mark("plain", f"{values[step]:.5g}", f"{values[step]:.9g}") for step in steps]
        for values in (args["uniforms"][row], ratios)
    ]
    return Picture(
        f"The draft tokens of row {row}. Each has to be accepted if its uniform is below "
        "target / draft, and rejected if it is not.",
        {"good": "as its uniform says", "bad": "against its uniform"},
        cells=[[Mark("plain", str(int(ids[s]))) for s in steps], *numbers, [*map(verdict, steps)]],
        rows=["token", "uniform", "target / draft", "accepted"],
        columns=[f"step {step}" for step in steps],
    )
