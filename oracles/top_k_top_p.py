"""The masking verdict: the survivors are a legal number of the best tokens, with their own bits."""

import math
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, bits, first_index
from kernelfuzz._core.errors import Failure
from kernelfuzz.oracles._ranking import row_chunks, traits
from kernelfuzz.oracles._rotation import unrepeated_rows
from kernelfuzz.oracles.filters import (
    FilterContract,
    Ties,
    blur,
    filter_traits,
    healthy,
    mass_band,
    rows_of,
    settings_in_words,
    survivors,
)
from kernelfuzz.oracles.formats import ROUNDOFF

# From these sizes on, finding the rows that repeat another takes less time than sorting them.
_MANY_ROWS, _MANY_LOGITS = 32, 2**20


def judge(args: Args, out: torch.Tensor, contract: FilterContract) -> None:
    """Unless ties go by their index, a rotated row with its answer rotated alike is as right."""
    batch, width = out.shape
    left = None
    if batch >= _MANY_ROWS and out.numel() >= _MANY_LOGITS and _tie_rule(args, contract) != "first":
        settings = [args[name] for name in ("k", "p") if args[name] is not None]
        left = unrepeated_rows([args["logits"], out], settings)
    for part in row_chunks(batch if left is None else len(left), width):
        _judge_rows(args, part if left is None else left[part], out, contract)


def _tie_rule(args: Args, contract: FilterContract) -> Ties:
    """The one that all of the call's filters promise."""
    promised = {"k": contract.top_k_ties, "p": contract.top_p_ties}
    rules = {rule for name, rule in promised.items() if args[name] is not None}
    return rules.pop() if len(rules) == 1 else "any"


def _judge_rows(
    args: Args, rows: slice | torch.Tensor, out: torch.Tensor, contract: FilterContract
) -> None:
    (logits, k, p), output = rows_of(args, rows), out[rows]
    sound, logits = healthy(logits)
    right = survivors(logits, k, p, contract)
    kept = ~output.isneginf()
    count = kept.sum(1, keepdim=True)
    worst_kept = torch.where(kept, logits, math.inf).amin(1, keepdim=True).double()
    best_lost = torch.where(kept, -math.inf, logits).amax(1, keepdim=True).double()
    broken = {
        "changed": (kept & (bits(output) != bits(logits))).any(1, keepdim=True),
        "order": best_lost > worst_kept + blur(contract, worst_kept, right.ranked[:, :1]),
        "few": count < right.fewest,
        "many": count > right.most,
    }
    if (rule := _tie_rule(args, contract)) == "all":
        broken["split"] = (best_lost == worst_kept) & (count > 0)
    if rule == "first":
        tied = logits == worst_kept
        broken["index"] = (tied & kept & ((tied & ~kept).cumsum(1) > 0)).any(1, keepdim=True)
    table = torch.cat(list(broken.values()), 1) & sound
    if table.any():
        row, problem = first_index(table)
        found = _Row(
            int(torch.arange(len(out))[rows][row]),
            logits[row],
            output[row],
            right.ranked[row],
            int(right.fewest[row]),
            int(right.most[row]),
        )
        raise _failure(args, found, list(broken)[problem], mass_band(contract, logits))


@dataclass(frozen=True)
class _Row:
    number: int
    logits: torch.Tensor
    output: torch.Tensor
    ranked: torch.Tensor
    fewest: int
    most: int


def _failure(args: Args, row: _Row, problem: str, contract_band: float) -> Failure:
    kept = ~row.output.isneginf()
    if problem == "changed":
        (column,) = first_index(kept & (bits(row.output) != bits(row.logits)))
        got, was = row.output[column].item(), row.logits[column].item()
        message = f"out[{row.number}, {column}] is {got:.9g}, but should be {was:.9g} or -inf"
        if math.isnan(got):
            return Failure("invalid", "returns NaN", message, row=row.number, at={"V": [column]})
        return Failure(
            "wrong", "changes a surviving logit", message, row=row.number, at={"V": [column]}
        )

    count, finite = int(kept.sum()), int(row.logits.isfinite().sum())
    subject = f"with {settings_in_words(args, row.number)}, row {row.number} keeps"
    if problem in ("few", "many"):
        symptom = {0: "keeps nothing", finite: "keeps every token"}.get(
            count, f"keeps too {problem}"
        )
        wanted = f"{row.fewest}" if row.fewest == row.most else f"{row.fewest} to {row.most}"
        between = slice(count, row.fewest) if problem == "few" else slice(row.most, count)
        shown = row.logits.argsort(descending=True, stable=True)[between][:4].tolist()
        mass = float(row.ranked.softmax(0)[between].sum())
        message = (
            f"{subject} {count} of {len(kept)} tokens, but should keep {wanted}: "
            f"{between.stop - between.start} too {problem}, "
            f"with {mass:.3g} of the row's probability"
        )
        if (
            "top-p" in filter_traits(args, row.number)
            and 0 < count < finite
            and mass + contract_band < finite * ROUNDOFF
        ):
            message += "; summing one by one in fp32 can do that, and mass_band= would allow it"
    else:
        lowest = torch.where(kept, row.logits, math.inf)
        stays = int((lowest == lowest.min()).nonzero()[-1])
        goes = int(torch.where(kept, -math.inf, row.logits).argmax())
        shown = [stays, goes]
        symptom = {
            "order": "drops a better token than it keeps",
            "split": "splits a tie",
            "index": "breaks a tie against the lower index",
        }[problem]
        message = (
            f"{subject} token {stays} ({row.logits[stays].item():.9g}) "
            f"but drops token {goes} ({row.logits[goes].item():.9g}), and so {symptom}"
        )
    special = traits(row.logits, float(row.ranked[row.fewest - 1]))
    special |= filter_traits(args, row.number)
    return Failure("wrong", symptom, message, row=row.number, traits=special, at={"V": shown})
