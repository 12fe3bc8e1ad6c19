"""Applies an operation's verdict, and derives from it what the engine needs."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core import axes, ranges
from kernelfuzz._core.callbacks import Callback, blaming, by_name, parameters
from kernelfuzz._core.case import Args, bits, first_index, wide
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, Fault, SetupError, Skip
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.outputs import declared
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.typed import build
from kernelfuzz._core.verdict import Outputs, Range, Sharpness


@dataclass(frozen=True)
class Passed:
    """What is known of a right answer."""

    specified: Mapping[str, torch.Tensor] = field(default_factory=dict)  # unless all elements are
    sharpness: Sharpness | None = None


def ask(function: Callback, args: Args, outputs: Outputs, contract: Contract, **more: Any) -> Any:
    """Call one of a verdict's functions."""
    return by_name(function, args, **{**outputs, "outputs": outputs, "contract": contract, **more})


def right_ranges(
    op: Operation, args: Args, outputs: Outputs, contract: Contract, **more: Any
) -> Iterator[Range]:
    judge = op.verdict.judge
    try:
        with blaming(judge):
            given = ask(judge, args, outputs, contract, **more)
            for right in [given] if isinstance(given, Range) else () if given is None else given:
                if not isinstance(right, Range) or (outputs and right.output not in outputs):
                    names = ", ".join(outputs)
                    raise SetupError(f"the verdict of {op.name} should give a Range for {names}")
                yield right
    except SetupError as error:
        # A reference never sees the answer, so its assertions say nothing of the target.
        if op.reference or not isinstance(refuted := error.__cause__, AssertionError):
            raise
        frame = traceback.extract_tb(refuted.__traceback__)[-1]
        cause = f"fails the assertion at {Path(frame.filename).name}:{frame.lineno}"
        raise Failure("wrong", cause, str(refuted) or frame.line or cause) from None


def ask_reference(op: Operation, args: Args, contract: Contract, **more: Any) -> None:
    """Raises Skip for an input that it cannot judge, before a target can be blamed for that."""
    rights = list(right_ranges(op, args, {}, contract, **more))
    if op.inferred_from is None:
        return
    shapes = {one.name: axes.shape_of(one.axes, sizes(op, args)) for one in declared(op, args)}
    for right in rights:
        if right.output in shapes and list(shapes[right.output]) != list(right.low.shape):
            raise Skip(f"the reference gives {right.output} another shape than was inferred")


def sees_outputs(op: Operation, args: Args) -> bool:
    """Whether the verdict depends on the target's answer, so that it cannot be worked out ahead."""
    names = {"outputs", "out", *(output.name for output in declared(op, args))}
    wanted = parameters(op.verdict.judge)
    return any(name in wanted and wanted[name].default is wanted[name].empty for name in names)


def judge(op: Operation, args: Args, outputs: Outputs, contract: Contract, **more: Any) -> Passed:
    """Raises Failure for a wrong answer."""
    _check_unwritten(op, args, outputs)
    masks: dict[str, torch.Tensor] = {}
    sharpness = None
    for right in right_ranges(op, args, outputs, contract, **more):
        output = outputs[right.output]
        with blaming(op.verdict.judge):  # its ranges may not fit the output
            wrong = ranges.off(right, output)
        if wrong.any():
            failure = ranges.failure(op, args, right, output)
            if explain := op.verdict.explain:
                told = ask(
                    explain, args, outputs, contract, fault=failure.fault, output=right.output
                )
                failure.fault = replace(failure.fault, **told)
                failure.args = (failure.fault.message,)
            raise failure
        if right.where is not None or not right.cause:
            mask = masks.setdefault(right.output, torch.zeros_like(output, dtype=torch.bool))
            ranges.part(right, mask).logical_or_(ranges.specified(right, wrong))
        if not right.cause:
            sharpness = ranges.sharpness(right, output).plus(sharpness or Sharpness())
    return Passed(masks, sharpness)


def _check_unwritten(op: Operation, args: Args, outputs: Outputs) -> None:
    """By bits, so that a stray write shows where NaN was, too."""
    for argument in op.updated:
        name = argument.name
        if argument.written is None or args.get(name) is None:
            continue
        stray = (bits(outputs[name]) != bits(args[name])) & ~written(argument.written, args, name)
        if stray.any():
            index = first_index(stray)
            now, was = (wide(tensor)[index].item() for tensor in (outputs[name], args[name]))
            message = f"{name}{list(index)} became {now:.9g}, but should stay {was:.9g}"
            at = {axis: [position] for axis, position in zip(argument.axes, index, strict=False)}
            cause = f"writes the wrong part of {name}"
            raise Failure("memory", cause, f"{message} ({int(stray.sum())} changed)", at=at)


def written(mask_of: Callback, args: Args, name: str) -> torch.Tensor:
    """A mask may leave out the inner axes."""
    with blaming(mask_of):
        mask: torch.Tensor = by_name(mask_of, args).bool()
        return mask.view(*mask.shape, *[1] * (args[name].ndim - mask.ndim)).expand_as(args[name])


def canonical(
    op: Operation, args: Args, outputs: Outputs, contract: Contract, passed: Passed
) -> Outputs:
    """The outputs without what is left open in them."""
    if op.verdict.canonical:
        return {**outputs, **ask(op.verdict.canonical, args, outputs, contract)}
    blanked = {
        name: torch.where(mask, bits(outputs[name]), 0).view(outputs[name].dtype)
        for name, mask in passed.specified.items()
    }
    return {**outputs, **blanked}


def picture(
    op: Operation, args: Args, calls: Sequence[Outputs], contract: Contract, fault: Fault
) -> Picture | None:
    if op.verdict.picture:
        drawn = ask(op.verdict.picture, args, calls[0], contract, calls=calls, fault=fault)
        if drawn is not None:
            return build(Picture, drawn, "picture") if isinstance(drawn, Mapping) else drawn
    for right in right_ranges(op, args, calls[0], contract):
        if ranges.off(right, calls[0][right.output]).any():
            return ranges.picture(right, calls[0][right.output])
    return None
