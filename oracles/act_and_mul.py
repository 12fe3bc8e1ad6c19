"""out = activation(gate) · (up + beta), where a limit caps the gate and clamps up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F

from kernelfuzz._core.bounds.derive import Allowances, derive
from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._steps import StepsContract, exactly, intermediate, stored, times, widened

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


@dataclass(frozen=True, kw_only=True)
class ActivationContract(StepsContract):
    activations: Sequence[Activation] = term(ACTIVATIONS, overlap("activations"))
    clamps: Literal["before", "after"] = "before"  # the activation, for the gate
    tanh_bits: int = 22  # tanh, and a sigmoid through it, are good to 2^-bits

    def __post_init__(self) -> None:
        Allowances(tanh_bits=self.tanh_bits)  # for its errors
        if not self.activations:
            raise SetupError("contract term activations allows nothing")

    def excludes(self, args: Args) -> str | None:
        listed = args["activation"] in self.activations
        return None if listed else f"the contract does not list the activation {args['activation']}"


def check(args: Args) -> None:
    if not args["x"].shape[1]:
        raise SetupError("a row needs at least one gate")
    if "alpha" in args and args["activation"] != "silu":
        raise SetupError('alpha goes with the activation "silu"')
    expect_input("x", args["x"], args["x"].isfinite(), "should be finite")


def activate(gate: torch.Tensor, activation: Activation, alpha: float) -> torch.Tensor:
    if activation == "silu":
        return gate * torch.sigmoid(alpha * gate)
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")


def ranges(
    x: torch.Tensor,
    activation: Activation,
    contract: ActivationContract,
    limit: float = torch.inf,
    alpha: float = 1.0,
    beta: float = 0.0,
    interleaved: bool = False,
) -> Range:
    """The activation has its derived bound in fp32. It and up + beta are the intermediates."""
    gate, up = (x[:, 0::2], x[:, 1::2]) if interleaved else x.tensor_split(2, dim=1)
    before, after = (limit, torch.inf) if contract.clamps == "before" else (torch.inf, limit)
    gate, up = gate.float().clamp(max=before), up.double().clamp(-limit, limit)

    allowances = Allowances(tanh_bits=contract.tanh_bits)
    bound = derive(activate, (gate, activation, alpha), {}, allowances).returned
    low, high, exact = (t.double().clamp(max=after) for t in (bound.low, bound.high, bound.value))
    factors = widened(exactly(up + beta), 4, up.abs() + abs(beta))
    out = times(*(intermediate(one, x.dtype, contract) for one in ((low, high), factors)))

    # A kernel may multiply the gate by up, or by 1 + erf, before anything makes it smaller.
    judged = ~bound.unjudged & (gate.abs() * (up.abs() + abs(beta)).clamp(min=1) < 2.0**126)
    expected = exact * (up + beta)
    return Range("out", *stored(out, x.dtype, contract.rounding), where=judged, expected=expected)
