"""The verdict of a user's operation: each element within a bound of the reference's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelfuzz._core.case import Args, dtype_name, first_index
from kernelfuzz._core.errors import Failure, Fault, SetupError, one_line
from kernelfuzz._core.picture import Picture, error_map
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._core.values import literal
from kernelfuzz.oracles._outputs import expect_tensor


@dataclass(frozen=True)
class Formula:
    """The user's functions. All take the arguments by position."""

    reference: Callable[..., Any]
    tolerance: Callable[..., Any] | None
    legal: Callable[..., object] | None


@dataclass(frozen=True)
class _Part:
    """One tensor of the output."""

    name: str
    dtype: torch.dtype
    expected: torch.Tensor
    bound: torch.Tensor

    def off(self, actual: torch.Tensor) -> torch.Tensor:
        if not self.dtype.is_floating_point and not self.bound.any():
            return actual != self.expected  # float64 would round large integers
        # No output can do better than to be the nearest value of its dtype.
        nearest = actual.double() == self.expected.to(self.dtype).double()
        close = (actual.double() - self.expected.double()).abs() <= self.bound
        return ~(nearest | close | self.expected.isnan())


def call(function: Callable[..., Any], *values: Any, **named: Any) -> Any:
    """What goes wrong in the definition says nothing about the kernel."""
    try:
        return function(*values, **named)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        name = getattr(function, "__name__", "function")
        raise SetupError(f"the operation's {name}() raises {one_line(error)}") from error


def _values(names: Sequence[str], args: Args) -> list[Any]:
    # Copies, as a reference may work in place.
    return [args[n].clone() if isinstance(args[n], torch.Tensor) else args[n] for n in names]


def check(formula: Formula, names: Sequence[str], args: Args) -> None:
    if formula.legal and not call(formula.legal, *_values(names, args)):
        raise SetupError("the operation's `legal` is false for these arguments")


def _parts(formula: Formula, names: Sequence[str], args: Args) -> list[_Part]:
    first, answer = args[names[0]], call(formula.reference, *_values(names, args))
    several = isinstance(answer, tuple)
    wanted = answer if several else (answer,)
    if not all(isinstance(part, torch.Tensor) for part in wanted):
        raise SetupError("the operation's reference should return a tensor or a tuple of them")
    bounds = call(formula.tolerance, answer, *_values(names, args)) if formula.tolerance else 0
    bounds = bounds if isinstance(bounds, tuple) else (bounds,) * len(wanted)
    usual = first.dtype if first.is_floating_point() else torch.float32
    parts = []
    for number, (expected, bound) in enumerate(zip(wanted, bounds, strict=True)):
        bound = torch.as_tensor(bound, dtype=torch.float64, device=first.device)
        parts.append(
            _Part(
                f"out[{number}]" if several else "out",
                usual if expected.dtype == torch.float64 else expected.dtype,
                expected.to(first.device),
                bound.expand(expected.shape).nan_to_num(0, posinf=math.inf),
            )
        )
    return parts


def _paired(parts: list[_Part], output: Any) -> Iterator[tuple[_Part, torch.Tensor]]:
    if parts[0].name == "out":
        output = (output,)
    elif not isinstance(output, tuple | list) or len(output) != len(parts):
        message = f"out is {type(output).__name__}, but should be {len(parts)} tensors"
        raise Failure("invalid", "returns the wrong number of tensors", message)
    for part, actual in zip(parts, output, strict=True):
        like = part.expected
        yield part, expect_tensor(actual, like, like.shape, [part.dtype], part.name)


def judge(formula: Formula, names: Sequence[str], args: Args, output: Any, contract: Any) -> None:
    first = args[names[0]]
    for part, actual in _paired(_parts(formula, names, args), output):
        if not (off := part.off(actual)).any():
            continue
        index = first_index(off)
        got, expected, bound = (t[index].item() for t in (actual, part.expected, part.bound))
        within = f"± {bound:.3g}" if bound else "exactly"
        message = (
            f"{part.name}{list(index)} is {got:.9g}, but should be {expected:.9g} "
            f"{within} ({int(off.sum())} of {off.numel()} are off)"
        )
        row = index[0] if actual.shape[:1] == first.shape[:1] else None
        traits = _traits(first if row is None else first[row])
        where = "" if part.name == "out" else f" in {part.name}"
        if math.isfinite(got):
            raise Failure("wrong", f"gives a wrong value{where}", message, row=row, traits=traits)
        cause = f"gives NaN or infinity{where}"
        raise Failure("invalid", cause, message, row=row, traits=traits)


def _traits(row: torch.Tensor) -> set[str]:
    """What tells one fault from another, when all that is known of either is a wrong value."""
    peak = float(row.double().abs().max()) if row.numel() else 1
    present = {"zeros": peak == 0, "tiny": 0 < peak < 2**-6, "huge": peak > 2**6}
    present[dtype_name(row.dtype)] = row.dtype != torch.float32
    return {name for name, found in present.items() if found}


def canonical(formula: Formula, names: Sequence[str], args: Args, output: Any, _: Any) -> Any:
    pairs = _paired(_parts(formula, names, args), output)
    parts = [torch.where(part.expected.isnan(), torch.zeros_like(t), t) for part, t in pairs]
    return tuple(parts) if isinstance(output, tuple | list) else parts[0]


def picture(
    formula: Formula, names: Sequence[str], args: Args, outputs: Sequence[Any], _: Any, fault: Fault
) -> Picture | None:
    for part, actual in _paired(_parts(formula, names, args), outputs[0]):
        if part.off(actual).any():
            window = ~part.expected.isnan()
            return error_map(actual, part.expected, part.bound, window, part.off(actual))
    return None


def assertions(formula: Formula, names: Sequence[str], args: Args, contract: Any) -> str:
    lines = ["# By the operation's reference, with the error that it allows. NaN is unspecified."]
    for part in _parts(formula, names, args):
        name, shape = part.name, list(part.expected.shape)
        expected = part.expected.double()
        rounded = part.expected.to(part.dtype).double()
        bound = torch.maximum(part.bound, (rounded - expected).abs().nan_to_num(0, posinf=0))
        if part.expected.is_floating_point():  # written as fp32, both take one more rounding
            expected = torch.where(rounded.isinf(), rounded, expected)
            bound = (bound + expected.abs().nan_to_num(0, posinf=0) * 2**-23) * (1 + 2**-22)
        shown = expected if part.expected.is_floating_point() else part.expected
        lines += [
            f"expected = torch.tensor({literal(shown.flatten())}, device=device).view({shape})",
            f"bound = torch.tensor({literal(bound.flatten())}, device=device).view({shape})",
            f"assert ({name}.shape, {name}.dtype) == (expected.shape, {part.dtype})",
            f"got = {name}.double()",
            "off = ~(((got - expected).abs() <= bound) | (got == expected) | expected.isnan())",
            f'assert not off.any(), f"{name}{{off.nonzero()[0].tolist()}} is {{got[off][0]}}, '
            'not {expected[off][0]}"',
        ]
    return "\n".join(lines) + "\n"
