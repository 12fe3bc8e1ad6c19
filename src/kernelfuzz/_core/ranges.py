"""Compares an output with its ranges, and says how it misses them."""

import math
from collections.abc import Sequence

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.case import Args, bits, dtype_name, first_index, wide
from kernelfuzz._core.errors import Failure, Kind
from kernelfuzz._core.evidence import EXPECTED, output_label
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.outputs import described
from kernelfuzz._core.picture import Picture, error_map
from kernelfuzz._core.values import preview
from kernelfuzz._core.verdict import Range, Sharpness

_SHOWN_WHOLE = 64  # elements; of a larger output, the failing row is shown
_TOO_WIDE = 1 / 4  # of an element's size, or of its row's


def ends(right: Range, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low = wide(torch.as_tensor(right.low, device=like.device)).expand(like.shape)
    if right.high is None:
        return low, low
    return low, wide(torch.as_tensor(right.high, device=like.device)).expand(like.shape)


def part(right: Range, output: torch.Tensor) -> torch.Tensor:
    return output if right.rows is None else output[right.rows]


def _with_a_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor[None]


def specified(right: Range, like: torch.Tensor) -> torch.Tensor:
    mask = ~ends(right, like)[0].isnan() if right.where is None else right.where
    return mask.to(like.device).expand(like.shape)


def off(right: Range, output: torch.Tensor) -> torch.Tensor:
    """The mask of the elements that are out of range."""
    got = wide(part(right, output))
    low, high = ends(right, got)
    inside = (got >= low) & (got <= high)
    if inside.all():
        return ~inside
    return specified(right, got) & ~(inside | (got.isnan() & low.isnan()))


def expected(right: Range, like: torch.Tensor) -> torch.Tensor:
    low, high = ends(right, like)
    if right.expected is not None:
        return wide(right.expected).to(like.device).expand(like.shape)
    return low if right.high is None else torch.where(low == high, low, low / 2 + high / 2)


def sharpness(right: Range, output: torch.Tensor) -> Sharpness:
    got = _with_a_row(part(right, output).double())
    if not got.numel():
        return Sharpness()
    (low, high), due, judged = ends(right, got), expected(right, got), specified(right, got)
    share = (got - due) / torch.where(got > due, high - due, due - low)
    size = due.double().nan_to_num(0, 0, 0).abs()
    size = torch.maximum(size, size.square().mean(-1, keepdim=True).sqrt())
    floor = torch.finfo(output.dtype).smallest_normal if output.is_floating_point() else 1
    too_wide = ~judged | ((high - low) / 2 > (_TOO_WIDE * size).clamp(min=floor))
    largest = share.abs().nan_to_num(0, 0, 0).masked_fill(~judged, 0).max()
    counted = ~due.isnan()  # what the operation leaves unspecified was never meant to show anything
    return Sharpness(int(counted.sum()), int((too_wide & counted).sum()), float(largest))


def failure(op: Operation, args: Args, right: Range, output: torch.Tensor) -> Failure:
    got, wrong, name = part(right, output), off(right, output), right.output
    index = first_index(wrong)
    place = (index[0] + (right.rows.start or 0), *index[1:]) if right.rows else index
    due, (low, high) = expected(right, got), ends(right, got)
    value, lowest, highest = (wide(tensor)[index].item() for tensor in (got, low, high))
    wanted = f"from {lowest:.9g} to {highest:.9g}" if lowest < highest else f"exactly {lowest:.9g}"
    message = (
        f"{name}{list(place) or ''} is {value:.9g}, but should be {wanted} "
        f"({int(wrong.sum())} of {wrong.numel()} are off)"
    )
    at = _positions(op, args, name, output, place)
    row = at[op.rows][0] if op.rows in at else None
    kind, cause = _symptom(
        op, args, right, output, math.isfinite(value) or not math.isfinite(lowest)
    )
    evidence = _evidence(output_label(op, name), got, due, wrong, index, place)
    if right.cause:
        return Failure(kind, cause, message, row=row, at=at, evidence=evidence)
    # With no cause of its own, the input and the error have to tell one fault from another.
    traits, error = _traits(op, args, row), _error(wide(got), due, wrong, index)
    more = {"evidence": evidence, "error": error, "detail": _detail(wide(got), due, wrong, index)}
    return Failure(kind, cause, message, row=row, at=at, traits=traits, **more)


def _symptom(
    op: Operation, args: Args, right: Range, output: torch.Tensor, finite: bool
) -> tuple[Kind, str]:
    name, where = right.output, "" if right.output == "out" else f" in {right.output}"
    if output_label(op, name) != name and torch.equal(bits(output), bits(args[name])):
        return "wrong", f"does not update {name}"
    if finite:
        return "wrong", right.cause or f"gives a wrong value{where}"
    return "invalid", right.invalid or f"gives NaN or infinity{where}"


def _positions(
    op: Operation, args: Args, name: str, output: torch.Tensor, place: Sequence[int]
) -> dict[str, list[int]]:
    """Where an element of an output lies on the arguments' axes."""
    known, at = sizes(op, args), {}
    if (description := described(op, name)) is None:
        first = op.tensors[0]  # it is taken to have the axes of that, where their sizes agree
        labels = axes.spelled_out(first.axes, args[first.name].ndim)
        both = zip(labels, place, output.shape, strict=False)
        return {label: [position] for label, position, size in both if known.get(label) == size}
    for label, position in zip(axes.spelled_out(description.axes, len(place)), place, strict=True):
        at[label], axis = [position], axes.parse(label)
        for factor in reversed(axis.factors) if axis.divisor == 1 and not axis.extra else ():
            position, within = divmod(position, known.get(str(factor), output.numel()))
            at[str(factor)] = [within]
    return at


def _evidence(
    label: str,
    got: torch.Tensor,
    due: torch.Tensor,
    wrong: torch.Tensor,
    index: tuple[int, ...],
    place: tuple[int, ...],
) -> dict[str, str]:
    if got.ndim > 1 and (got.numel() > _SHOWN_WHOLE or index != place):
        label = f"{label} at {list(place[:-1])}"
        got, due, wrong, index = got[index[:-1]], due[index[:-1]], wrong[index[:-1]], index[-1:]
    focus = [[position] for position in index]
    if got.ndim:
        columns = wrong[index[:-1]].nonzero().flatten()[:4].tolist()
        focus[-1] = [*columns, index[-1] - 1, index[-1] + 1]
    return {label: preview(got, focus, True), EXPECTED: preview(due, focus, True)}


def _error(got: torch.Tensor, due: torch.Tensor, wrong: torch.Tensor, at: tuple[int, ...]) -> float:
    """The largest error in the failing row, over that row's largest value, up to 1."""
    got, due, wrong = (_with_a_row(t[at[:-1]]) for t in (got.double(), due.double(), wrong))
    size = due.nan_to_num(0, 0, 0).abs().max()
    return float(((got - due)[wrong].abs().max() / size).nan_to_num(1).clamp(max=1))


def _detail(got: torch.Tensor, due: torch.Tensor, wrong: torch.Tensor, at: tuple[int, ...]) -> str:
    value, right = float(got[at]) + 0.0, float(due[at]) + 0.0  # without the sign of a zero
    if not math.isfinite(value) or not math.isfinite(right):
        return f"{value:.3g} in place of {right:.3g}"
    row = _with_a_row(wrong[at[:-1]])
    where = ", in the last column alone" if len(row) > 2 and not row[:-1].any() else ""
    if value == 0 or right == 0 or not 0.5 <= value / right <= 2:
        return f"{value:.3g} in place of {right:.3g}{where}"
    excess = value / right - 1
    amount = f"{100 * abs(excess):.2g}%" if abs(excess) >= 1e-3 else f"{abs(excess):.1e} of itself"
    return f"too {'large' if excess > 0 else 'small'} by {amount.replace('1e+02', '100')}{where}"


def _traits(op: Operation, args: Args, row: int | None) -> set[str]:
    first = op.tensors[0]
    values = args[first.name]
    if row is not None and axes.spelled_out(first.axes, values.ndim)[:1] == (op.rows,):
        values = values[row]
    if not values.is_floating_point() or not values.numel():
        return set()
    peak = float(values.double().abs().max())
    present = {"zeros": peak == 0, "tiny": 0 < peak < 2**-6, "huge": peak > 2**6}
    present[dtype_name(values.dtype)] = values.dtype != torch.float32
    return {name for name, found in present.items() if found}


def picture(right: Range, output: torch.Tensor) -> Picture:
    got = part(right, output)
    low, high = ends(right, got)
    due, bound = expected(right, got).double(), ((high - low) / 2).double().nan_to_num(0)
    return error_map(got, due, bound, specified(right, got), off(right, output), right.output)
