"""scale = min(max|x|, ceiling) / q_max for each group, and q = x / scale, saturated and rounded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from kernelfuzz._core.case import Args, dtype_name, expect_input
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Outputs, Range
from kernelfuzz.oracles._steps import Ends, StepsContract
from kernelfuzz.oracles.formats import ROUNDOFF

# The least and the most that libraries take for q_max.
Q_MAX = {torch.float8_e4m3fn: (448, 448), torch.float8_e4m3fnuz: (224, 240), torch.int8: (127, 127)}
Granularity = Literal["group", "token", "tensor"]
_LARGEST = 2.0**100  # fp32 holds the scale of this and of its reciprocal, and their reciprocals
# A scale or a quotient takes up to three fast divisions, of 2 ulps each, and a few products.
_ERROR = 16 * ROUNDOFF
_LOG2_ERROR = 2.0**-14  # in the scale, if its logarithm is off by four ulps of 128


@dataclass(frozen=True, kw_only=True)
class QuantizeContract(StepsContract):
    out_dtypes: Sequence[torch.dtype] = term(tuple(Q_MAX), overlap("out_dtypes"))
    granularities: Sequence[Granularity] = term(get_args(Granularity), overlap("granularities"))
    scale_floor: float | None = None  # None stands for any, up to 1 / (512·q_max)

    def __post_init__(self) -> None:
        if not self.out_dtypes or not set(self.out_dtypes) <= set(Q_MAX):
            names = ", ".join(map(dtype_name, Q_MAX))
            raise SetupError(f"contract term out_dtypes should list some of {names}")
        if not self.usable_granularities:
            raise SetupError("contract term granularities allows nothing")

    @property
    def usable_granularities(self) -> list[Granularity]:
        """A target that lists the sizes of its groups does not take None for one."""
        return [one for one in self.granularities if one != "tensor" or "group" not in self.sizes]

    def excludes(self, args: Args) -> str | None:
        group, whole = args["group"], args["x"].shape[1]
        kinds = {"tensor"} if group is None else {"group", "token"} if group == whole else {"group"}
        if args["dtype"] not in self.out_dtypes:
            return f"the contract does not give {dtype_name(args['dtype'])}"
        return None if kinds & {*self.usable_granularities} else "the contract narrows group"

    def is_batch_invariant(self, args: Args) -> bool:
        return self.batch_invariant and (args["group"] is not None or "scale" in args)


def check(args: Args) -> None:
    x, group = args["x"], args["group"]
    if not x.shape[1] or (group is None and not len(x)):
        raise SetupError("a group needs at least one element")
    if x.shape[1] % (group or 1):
        raise SetupError(f"group is {group}, but should divide D={x.shape[1]}")
    if "scale" in args and (group or "ceiling" in args or args.get("power_of_two")):
        raise SetupError("a given scale goes with group=None, and with no other option")
    expect_input("x", x, x.float().abs() <= _LARGEST, "should be within ±2¹⁰⁰")


def _scales(peak: torch.Tensor, q_max: int, floor: float | None, power_of_two: bool) -> Ends:
    low = (peak / q_max).clamp(min=floor or 0)
    high = low.clamp(min=1 / (512 * q_max)) if floor is None else low
    if power_of_two:
        low, high = low * (1 - _LOG2_ERROR), high * (1 + _LOG2_ERROR)
        low, high = low.log2().ceil().exp2(), high.log2().ceil().exp2()
    return low * (1 - _ERROR), high * (1 + _ERROR)


def _step(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | int:
    """The distance between the codes on either side."""
    if dtype == torch.int8:
        return 1
    binade = (value.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return binade.clamp(min=torch.finfo(dtype).smallest_normal) / 8


def _codes(exact: torch.Tensor, dtype: torch.dtype, rounding: str) -> Ends:
    """A tie may go either way, and so may what lies beside one."""
    least, most = Q_MAX[dtype]
    error = _ERROR * exact.abs()
    low = (exact - error).clamp(-most - (dtype == torch.int8), least)
    high = (exact + error).clamp(-least, most)
    down, up = _step(low, dtype), _step(high, dtype)
    if rounding == "any":
        return (low / down).floor() * down, (high / up).ceil() * up
    return (low / down - 0.5).ceil() * down, (high / up + 0.5).floor() * up


def ranges(args: Args, outputs: Outputs, contract: QuantizeContract) -> Iterator[Range]:
    """The codes are judged by the scales that the kernel returned."""
    x, group, dtype = args["x"].double(), args["group"], args["dtype"]
    name, floor = "scales" if group else "tensor_scale", contract.scale_floor
    got, powers = outputs[name].double(), bool(args.get("power_of_two"))
    groups = x.unflatten(1, (x.shape[1] // group, group)) if group else x.reshape(1, 1, -1)
    peak = groups.abs().amax(2).clamp(max=args.get("ceiling", _LARGEST))
    vanishing = (peak < 1 / _LARGEST) & ("scale" not in args and not floor)
    if "scale" in args:
        yield Range(name, args["scale"], cause="does not return the given scale")
    else:
        (low, high), other = (_scales(peak, q_max, floor, powers) for q_max in Q_MAX[dtype])
        by_other = (got >= other[0]) & (got <= other[1])
        low, high = other[0].where(by_other, low), other[1].where(by_other, high)
        low, high = low.masked_fill(vanishing, 0), high.masked_fill(vanishing, _LARGEST)
        due = (peak / Q_MAX[dtype][0]).clamp(low, high)
        yield Range(name, low, high, expected=due)
        if powers:  # a floor need not be one
            power, floored = got.log2().round().exp2(), peak < 1 / 512
            ends, where = (power * (1 - _ERROR), power * (1 + _ERROR)), ~floored
            yield Range(name, *ends, where=where, cause="gives a scale that is no power of two")
    exact = (groups / got[..., None]).masked_fill(groups == 0, 0)
    judged = (~vanishing[..., None] | (groups == 0)).view_as(x)
    yield Range("q", *_codes(exact.view_as(x), dtype, contract.rounding), where=judged)
