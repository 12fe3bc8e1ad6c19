"""The description of `sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture, ranking
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs import distributions
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.distributions import MODEST, NARROW, RAGGED, UNLIKE_ROWS, LongTest
from kernelfuzz._inputs.filters import FilteredRow, filter_args, filtered_row, with_unfiltered_rows
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._inputs.sizes import ROWS, TINY_WIDTHS, WIDTHS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.sampling import _filters
from kernelfuzz._ops.sampling._draws import draws_picture
from kernelfuzz._ops.sampling._scripts import sample_script
from kernelfuzz.oracles import filters
from kernelfuzz.oracles import sample as oracle
from kernelfuzz.oracles.formats import INDICES

_PER_ROW: dict[str, Any] = {
    "temperature": (1, 0.7, 0.5, 0.1, 0.01, 1.5, 2, 100),
    "min_p": (0, 1e-6, 0.02, 0.05, 0.1, 0.3, 0.5, 1),
    "row_seeds": 2**30,
    "uniforms": distributions.UNIFORMS,
}
# A search for rare draws with at most so many logits chooses each row from so many candidates.
_MOST_TO_CHOOSE, _CANDIDATES = 2**11, 32
# From so many logits on, outputs are no more than rows, as a case's cost is told by its logits.
_MANY_LOGITS = 2**20


def shapes(
    rng: Generator, shape: Shape, contract: oracle.SampleContract, turn: int | None
) -> Shape:
    narrow = LongTest("rare draws", {"B": [UNLIKE_ROWS], "V": NARROW})
    wide = LongTest("rare draws", {"B": [1], "V": RAGGED})
    bias = LongTest("bias", {"B": [1], "V": MODEST}, effort=4)
    # Few tokens are each drawn often enough to tell one from the next; 2^-26 takes sheer numbers.
    faint = LongTest("faint tail", {"B": [1], "V": (16, 24)}, effort=4)
    if distributions.faint_bits(contract.noise_bits) > 24:
        faint = LongTest("faint tail", {"B": [1], "V": (1000, 2048)})
    tests = (faint, wide, narrow, wide, bias, wide, narrow, wide)
    shape = distributions.in_turn(rng, shape, contract, turn, tests)
    if shape.get("test", "bias") != "bias":  # these would change the tail, or replace the noise
        shape |= dict.fromkeys(("temperature", "min_p", "uniforms", "indices"))
    if shape["indices"] and shape["B"] and ROWS_BEFORE not in shape:
        return _with_indices(rng, shape, contract)
    shape |= dict.fromkeys(("indices", "output_seeds"))
    return shape | ({"uniforms": None} if shape["row_seeds"] else {})


def _with_indices(rng: Generator, shape: Shape, contract: oracle.SampleContract) -> Shape:
    """It takes two rows to mistake one for another. Outputs are fewer, as many, or more."""
    rows = contract.nearest("B", max(shape["B"], 2))
    counts = [1, rows // 2 + 1, rows, rows]
    if rows * shape["V"] < _MANY_LOGITS:
        counts += [rows + 1, 2 * rows, 2 * rows + 1]
    sizes = {"B": rows, "N": contract.nearest("N", pick(rng, counts))}
    return shape | sizes | dict.fromkeys(("row_seeds", "uniforms"))


def _row(rng: Generator, test: str | None, contract: oracle.SampleContract) -> FilteredRow:
    if test == "faint tail":
        return FilteredRow(distributions.faint(rng, contract.noise_bits), "V", "1")
    if test == "rare draws":
        return distributions.filtered(rng, distributions.trapped(rng))
    if test or rng.random() < 0.5:
        return distributions.filtered(rng, distributions.decisive(rng))
    return filtered_row(rng, contract.nan_rows)


def filtered_rows(
    rng: Generator, shape: Shape, contract: oracle.SampleContract, device: torch.device
) -> Args:
    test = shape.get("test")
    if test == "rare draws" and shape["B"] * shape["V"] <= _MOST_TO_CHOOSE:
        return {**_rows_that_sum_short(rng, shape, contract, device), **_options(rng, shape)}
    count = range(min(shape["B"], UNLIKE_ROWS)) if test else _filters.distinct_rows(rng, shape)
    args = filter_args(rng, [_row(rng, test, contract) for _ in count], shape, device)
    args = args if test else with_unfiltered_rows(rng, args, len(count))
    if shape["temperature"]:  # a peak that overflows on division has no softmax
        logits = args["logits"]
        bounded = logits.float().clamp(-1e35, 1e35).to(logits.dtype)
        args["logits"] = torch.where(logits.isfinite(), bounded, logits)
    return {**args, **_options(rng, shape)}


def _options(rng: Generator, shape: Shape) -> Args:
    options = {name: rng.choice(values, shape["B"]) for name, values in _PER_ROW.items()}
    if shape["output_seeds"]:
        options["output_seeds"] = rng.choice(_PER_ROW["row_seeds"], shape["N"])
    return options


def _rows_that_sum_short(
    rng: Generator, shape: Shape, contract: oracle.SampleContract, device: torch.device
) -> Args:
    """Of many rows, those whose fp32 probabilities add up to the least.

    A draw can then lie above the whole sum. This ranks by the roundings that every kernel shares,
    which makes that two to three times as likely under any order of summing.
    """
    count = _CANDIDATES * shape["B"]
    rows = [_row(rng, "rare draws", contract) for _ in range(count)]
    args = filter_args(rng, rows, {**shape, "B": count}, torch.device("cpu"))
    passed = args | {name: None for name in ("k", "p") if not shape[name]}
    logits = args["logits"].double()
    weights = (logits - logits.amax(1, keepdim=True)).exp().float()
    weights *= oracle.support(passed, contract).allowed
    total = (weights / weights.double().sum(1, keepdim=True).float()).double().sum(1)
    chosen = total.argsort(stable=True)[: shape["B"]]
    return {name: value[chosen].to(device) for name, value in args.items()}


def fewer_rows(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """Without the outputs of the rows that go, and then with those moved to other rows."""
    kept = keep(args, index)
    if "indices" in args and (stays := torch.isin(args["indices"], index)).any():
        places = (args["indices"][stays, None] == index).int().argmax(1).int()
        seeds = {"output_seeds": args["output_seeds"][stays]} if "output_seeds" in args else {}
        yield {**kept, "indices": places, **seeds}
    yield kept


def canonical(args: Args, outputs: Outputs) -> Outputs:
    sound = filters.healthy(args["logits"])[0].flatten()[oracle.source_rows(args)]
    return {name: tokens.where(sound, 0) for name, tokens in outputs.items()}


def picture(
    args: Args, calls: Sequence[Outputs], contract: oracle.SampleContract, fault: Fault
) -> Picture | None:
    row, right = fault.row or 0, oracle.support(args, contract)
    (output,) = fault.at.get("N", [row])
    draws = [oracle.drawn(call).view(-1, len(right.allowed)) for call in calls]
    if fault.kind == "distribution":
        return draws_picture(draws, right.law, [output], fault)
    if fault.kind == "invalid":
        return None
    logits, allowed = args["logits"][row], right.allowed[output]
    drawn = torch.cat(draws)[:, output].bincount(minlength=len(logits)) > 0
    whose = right.law.describe(output)
    what = f"The logits of {whose}, where a token counts as kept if it was or may be drawn"
    return ranking(what, logits, drawn | allowed, int(allowed.sum()), int(allowed.sum()))


operation(
    "sample",
    summary="one draw per row from the filtered softmax",
    arguments={
        **_filters.ARGUMENTS,
        "seed": scalar(int, role=roles.Seed()),
        "temperature": tensor("B", least=float(np.float32(1e-3)), most=1000, keyword=True),
        "min_p": tensor("B", least=0, most=1, keyword=True),
        "row_seeds": tensor("B", dtypes=[torch.int64], keyword=True),
        "uniforms": tensor("B", dtypes=[torch.float64], keyword=True),
        "indices": replace(tensor("N", role=roles.Index("B"), keyword=True), added_later=True),
        "output_seeds": replace(tensor("N", dtypes=[torch.int64], keyword=True), added_later=True),
    },
    outputs={
        "out": tensor("B", dtypes=INDICES, when="not indices"),
        "ids": tensor("N", dtypes=INDICES, when="indices"),
    },
    batch="B",
    long_axis="V",
    contract=oracle.SampleContract,
    legal=oracle.check,
    verdict=Verdict(
        oracle.judge,
        repeated=oracle.test_distribution,
        restage=oracle.restage,
        canonical=canonical,
        script=sample_script,
        picture=picture,
        leeway="random draws",
    ),
    inputs=[filtered_rows],
    shared_inputs=False,
    # Draws are shared among a case's rows, so few rows make a sharp test.
    sizes={
        "B": ((1,), (1,), (1, 2, 3), *ROWS),
        "V": (TINY_WIDTHS[1:], (50, 64, 100), *WIDTHS),
        "N": None,
    },
    shapes=shapes,
    shrink={"B": fewer_rows, "V": _filters.fewer_tokens},
    priorities=_filters.priorities,
    simpler=_filters.simpler,
)
