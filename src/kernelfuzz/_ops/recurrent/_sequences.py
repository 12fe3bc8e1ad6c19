"""What the descriptions share, and the check that two calls end as one does."""

import textwrap
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import torch

from kernelfuzz._core import judging, roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, Fault
from kernelfuzz._core.legality import outside
from kernelfuzz._core.verdict import Trial, Verdict
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.catalogue import bundled_operation

BATCH = {
    "starts": tensor("B+1", role=roles.Offsets("T")),
    # `legal` says that they are distinct, since a contract may pad with slot 0.
    "slots": tensor("B", role=roles.Index("S", skip=-1)),
}
_EFFORT = 1 / 4  # that a case needs for the two further calls
_TWO_CALLS = """
def check_all(out):
{checks}


check_all(out)
joined, held = torch.empty_like(out), states
for rows, changes in [
{calls}
]:
    joined[rows] = call(**changes, states=held)
    held = after["states"].clone()
check_all(joined)  # fed in two calls, the sequences end as they do in one
"""


def _halves(name: str, args: Args) -> list[tuple[torch.Tensor, Args]]:
    """The rows of two calls, and the arguments that change. A lone token goes in the first."""
    starts = args["starts"]
    lengths = starts.diff()
    later = lengths // 2
    if not later.any():
        return []
    by_token = [one.name for one in bundled_operation(name).tensors if one.axes[0] == "T"]
    rows = torch.arange(int(starts[-1]), device=starts.device)
    is_later = rows >= (starts[1:] - later).repeat_interleave(lengths.long())

    def part(rows: torch.Tensor, lengths: torch.Tensor, **others: torch.Tensor) -> Args:
        ends = torch.cat([starts[:1], lengths.cumsum(0).to(starts.dtype)])
        return {**{name: args[name][rows] for name in by_token}, "starts": ends, **others}

    going_on = {"slots": args["slots"][later > 0]}
    if "has_state" in args:
        going_on["has_state"] = torch.ones_like(going_on["slots"], dtype=torch.bool)
    first, second = rows[~is_later], rows[is_later]
    return [
        (first, part(first, lengths - later)),
        (second, part(second, later[later > 0], **going_on)),
    ]


def verdict(name: str, ranges: Callback) -> Verdict:
    def in_two_calls(args: Args, trial: Trial) -> None:
        halves = _halves(name, args) if trial.effort >= _EFFORT else []
        if not halves or not all(trial.takes({**args, **changes}) for _, changes in halves):
            return
        outs: list[torch.Tensor] = []
        states = args["states"]
        for _, changes in halves:
            answer = trial.call({**args, **changes, "states": states})
            outs, states = [*outs, answer["out"]], answer["states"]
        out = torch.cat(outs)[torch.cat([rows for rows, _ in halves]).argsort()]
        try:
            joined = {"out": out, "states": states}
            judging.judge(bundled_operation(name), args, joined, trial.contract)
        except Failure as failure:
            cause, fault = "ends otherwise when fed in two calls", failure.fault
            message = f"with each sequence cut in half and fed in two calls, {fault.message}"
            failure.fault = replace(fault, cause=cause, message=message, detail="")
            raise

    def script(args: Args, contract: Contract, usual_checks: Callable[[], str]) -> str:
        halves = _halves(name, args)
        parts = ({**args, **changes} for _, changes in halves)
        if not halves or any(outside(bundled_operation(name), contract, one, {}) for one in parts):
            return usual_checks()
        calls = "\n".join(f"    {_as_code(*half)}," for half in halves)
        checks = textwrap.indent(usual_checks().strip(), "    ")
        return _TWO_CALLS.format(checks=checks, calls=calls)

    return Verdict(ranges, repeated=in_two_calls, script=script, explain=_explain)


def _as_code(rows: torch.Tensor, changes: Args) -> str:
    values = (
        f"{name}=torch.tensor({value.tolist()}, dtype={value.dtype}, device=device)"
        if name in (*BATCH, "has_state")
        else f"{name}={name}[{rows.tolist()}]"
        for name, value in tensors(changes).items()
    )
    return f"({rows.tolist()}, dict({', '.join(values)}))"


def _explain(args: Args, fault: Fault, output: str) -> dict[str, object]:
    """Which sequence it is, and how far into it."""
    starts, slots = args["starts"].tolist(), args["slots"].tolist()
    if output == "out":
        (token,) = fault.at["T"]
        row = bisect_right(starts, token) - 1
        where = f"that is token {token - starts[row]} of sequence {row}"
    elif (slot := fault.at["S"][0]) in slots:
        row = slots.index(slot)
        where = f"that is the slot of sequence {row}"
    else:
        return {}
    message = f"{fault.message}; {where}, whose length is {starts[row + 1] - starts[row]}"
    return {"row": row, "message": message}
