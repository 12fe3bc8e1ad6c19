"""The record of `sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Corner, Operation, Shape, dtypes
from kernelfuzz._core.picture import Picture, ranking
from kernelfuzz._core.values import literal
from kernelfuzz._inputs import studied
from kernelfuzz._inputs.corners import in_turn, study, vast
from kernelfuzz._inputs.filters import FILTERS, FilteredRow, filter_args, filtered_rows
from kernelfuzz._inputs.rows import SEEDS
from kernelfuzz._inputs.sizes import ROWS, TINY_WIDTHS, WIDTHS, option, size
from kernelfuzz._ops.sampling import _filters
from kernelfuzz._ops.sampling._draws import draws_picture
from kernelfuzz.oracles import filters
from kernelfuzz.oracles import sample as oracle

ARGUMENTS = (
    *_filters.ARGUMENTS,
    Argument(name="seed", types=(int,)),
    Argument(name="temperature", axes=("B",), types=(torch.float32,), keyword=True),
    Argument(name="min_p", axes=("B",), types=(torch.float32,), keyword=True),
    Argument(name="row_seeds", axes=("B",), types=(torch.int64,), keyword=True),
    Argument(name="uniforms", axes=("B",), types=(torch.float64,), keyword=True),
)
OPTIONS = ("temperature", "min_p", "row_seeds", "uniforms")
# The ends, which a generator gives once in 2^24 draws. fp32 holds these too.
_UNIFORMS = (0, 0, 2**-24, 0.25, 0.5, 1 - 2**-23, 1 - 2**-24, 1 - 2**-24)
# Draws are shared among a case's rows, so few rows make a sharp test.
SHARP_ROWS = ((1,), (1,), (1, 2, 3), *ROWS)


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    rows: list[FilteredRow]
    seed: int

    def expand(self, device: torch.device) -> Args:
        shape, rng = self.shape, np.random.default_rng(self.seed)
        expanded = [row.expand(shape["V"], "k" in shape["filters"]) for row in self.rows]
        args = filter_args(expanded, shape, device)
        args["seed"] = self.seed

        def per_row(choices: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.from_numpy(rng.choice(choices, shape["B"])).to(device, dtype)

        if shape["temperature"]:
            args["temperature"] = per_row((1, 0.7, 0.5, 0.1, 0.01, 1.5, 2, 100), torch.float32)
            logits = args["logits"]  # a peak that overflows on division has no softmax
            args["logits"] = torch.where(
                logits.isfinite(), logits.float().clamp(-1e35, 1e35).to(logits.dtype), logits
            )
        if shape["min_p"]:
            args["min_p"] = per_row((0, 1e-6, 0.02, 0.05, 0.1, 0.3, 0.5, 1), torch.float32)
        if shape["uniforms"] and not shape["row_seeds"]:
            args["uniforms"] = per_row(_UNIFORMS, torch.float64)
        if shape["row_seeds"]:
            args["row_seeds"] = per_row(2**30, torch.int64)
        return args

    def families(self) -> Iterator[str]:
        return _filters.families(self.shape, self.rows)


def shapes(contract: oracle.SampleContract) -> st.SearchStrategy[Shape]:
    return st.fixed_dictionaries(
        {
            "B": size(contract, "B", *SHARP_ROWS),
            "V": size(contract, "V", TINY_WIDTHS[1:], (50, 64, 100), *WIDTHS),
            "filters": FILTERS,
            "dtype": st.sampled_from(dtypes(OPERATION, contract)),
            **{name: option(contract, name) for name in OPTIONS},
        }
    )


def corners(contract: oracle.SampleContract) -> Iterator[Corner]:
    # The other options would change the tail, or stand in for the noise that is studied.
    plain = shapes(replace(contract, options=[*{"row_seeds"} & {*contract.options}]))
    narrow = study(plain, contract, "accidents", {"B": [studied.UNLIKE_ROWS], "V": studied.NARROW})
    wide = study(plain, contract, "accidents", {"B": [1], "V": studied.RAGGED})
    bias = study(shapes(contract), contract, "bias", {"B": [1], "V": studied.MODEST}, effort=4)
    # Few tokens are each drawn often enough to tell one from the next; 2^-26 takes sheer numbers.
    faint = study(plain, contract, "faint tail", {"B": [1], "V": (16, 24)}, effort=4)
    if studied.faint_bits(contract.noise_bits) > 24:
        faint = study(plain, contract, "faint tail", {"B": [1], "V": (1000, 2048)})
    yield from vast(shapes(contract), contract, "B", "V")
    yield from in_turn(faint, wide, narrow, wide, bias, wide, narrow, wide)


def recipes(shape: Shape, contract: oracle.SampleContract) -> st.SearchStrategy[Recipe]:
    decisive, aim = studied.filtered(studied.DECISIVE), shape.get("study")
    if aim == "faint tail":
        row = st.builds(FilteredRow, studied.faint(contract.noise_bits), st.just("V"), st.just("1"))
    elif aim:
        row = decisive if aim == "bias" else studied.filtered(studied.TRAPPED)
    else:
        row = decisive | filtered_rows(contract.nan_rows)
    distinct = min(shape["B"], studied.UNLIKE_ROWS)
    every_row = st.lists(row, min_size=distinct, max_size=distinct)
    rows = every_row if aim else _filters.some_rows(row, shape)
    return st.builds(Recipe, st.just(shape), rows, SEEDS)


def assertions(args: Args, contract: oracle.SampleContract) -> str:
    right, logits = oracle.support(args, contract), args["logits"].float()
    lowest, surely = (
        logits.masked_fill(~mask, torch.inf).amin(1) for mask in (right.allowed, right.law.sure > 0)
    )
    law = right.law
    ranges = torch.stack(law.bounds(law.sure, law.optional, right.allowed), 1)
    ranges = ranges if ranges.numel() <= 2**12 else ranges[:0]
    vectors = [name for name in ("k", "p", *OPTIONS[:2]) if args.get(name) is not None]
    changes = "".join(f", {name}={name}.repeat(copies)" for name in vectors)
    if "row_seeds" in args:
        changes += ", row_seeds=(seed + i) * copies * B + torch.arange(copies * B, device=device)"
    if "uniforms" in args:
        changes += ", uniforms=torch.rand(copies * B, device=device).double()"
    scaled = "x.double() / temperature[row]" if "temperature" in args else "x.double()"
    return f"""\
# By float64 arithmetic: the lowest logit that may be drawn, and the lowest that has to be.
lowest = {literal(lowest)}
surely = {literal(surely)}
# The least and the greatest probability of each token, if the case is small.
ranges = torch.tensor({literal(ranges)}, device=device)
B, V = logits.shape
assert 0 <= out.min() and out.max() < V, f"draws tokens {{out.min()}} to {{out.max()}}"
filtered = logits.gather(1, out[:, None].long())[:, 0] < torch.tensor(lowest, device=device)
assert not filtered.any(), f"draws a filtered token in rows {{filtered.nonzero().flatten()}}"
for copies in (1, max(2, min(2**15 // B, 2 ** (26 if device == "cuda" else 20) // (B * V)))):
    draws = torch.stack(
        [call(logits=logits.repeat(copies, 1){changes}, seed=seed + i) for i in range(64)]
    ).view(64, copies, B).long()
    assert 0 <= draws.min() and draws.max() < V, f"draws tokens {{draws.min()}} to {{draws.max()}}"
    for row in {filters.healthy(logits)[0].flatten().nonzero().flatten()[:64].tolist()}:
        x, drawn = logits[row], draws[..., row]
        assert x[drawn].min() >= lowest[row], f"row {{row}} draws a logit of {{x[drawn].min()}}"
        if len(ranges):
            seen, (low, high) = drawn.flatten().bincount(minlength=V), ranges[row] * drawn.numel()
            off = (seen < low - 7 * low.sqrt() - 20) | (seen > high + 7 * high.sqrt() + 20)
            assert not off.any(), f"row {{row}}: counts {{seen}}, not from {{low}} to {{high}}"
        sure = x >= surely[row]
        probs, order = ({scaled})[sure].softmax(0).sort()
        counts = drawn.flatten().bincount(minlength=V)[sure][order]
        for rate, seen in ((probs, counts), (probs.cumsum(0), counts.cumsum(0))):
            due = rate * counts.sum()
            assert ((seen - due).abs() <= 7 * due.sqrt() + 20).all(), f"{{seen}} for {{due}}"
        for one, other in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):
            both = sure[one] & sure[other]
            same, due = (both & (one == other)).sum(), both.sum() * (probs**2).sum()
            assert same <= due + 14 * due.sqrt() + 20, f"{{same}} equal neighbours for {{due}}"
"""


def canonical(args: Args, output: torch.Tensor, contract: oracle.SampleContract) -> torch.Tensor:
    return torch.where(filters.healthy(args["logits"])[0].flatten(), output, 0)


def picture(
    args: Args, outputs: Sequence[torch.Tensor], contract: oracle.SampleContract, fault: Fault
) -> Picture | None:
    row, right = fault.row or 0, oracle.support(args, contract)
    draws = [output.view(-1, len(args["logits"])).long() for output in outputs]
    if fault.kind == "distribution":
        return draws_picture(draws, right.law, [row], fault)
    if fault.kind == "invalid":
        return None
    logits, allowed = args["logits"][row], right.allowed[row]
    drawn = torch.cat(draws)[:, row].bincount(minlength=len(logits)) > 0
    what = f"The logits of row {row}, where a token counts as kept if it was or may be drawn"
    return ranking(what, logits, drawn | allowed, int(allowed.sum()), int(allowed.sum()))


OPERATION: Operation = Operation(
    name="sample",
    summary="one draw per row from the filtered softmax",
    arguments=ARGUMENTS,
    contract=oracle.SampleContract,
    shapes=shapes,
    recipes=recipes,
    corners=corners,
    work=lambda shape: shape["B"] * shape["V"],
    check=oracle.check,
    excludes=filters.excludes,
    judge=oracle.judge,
    study=oracle.study,
    restage=oracle.restage,
    reseed=lambda args, number: {**args, "seed": number},
    canonical=canonical,
    separable=lambda args: "row_seeds" in args or "uniforms" in args,
    cuts=_filters.cuts(ARGUMENTS),
    standouts=_filters.standouts,
    simpler=_filters.simpler,
    assertions=assertions,
    picture=picture,
    leeway="random draws",
)
