"""`operation`, which makes the engine's record of a description."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ParamSpec

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.operation import Classes, Operation
from kernelfuzz._core.roles import Index
from kernelfuzz._core.verdict import Verdict
from kernelfuzz._ops import registry
from kernelfuzz._ops._inference.description import infer
from kernelfuzz._ops._inference.example import example_of, plain_torch
from kernelfuzz._ops._inference.inputs import FromExample
from kernelfuzz._ops.arguments import resolved
from kernelfuzz._ops.reference import DERIVED, Reference, ReferenceContract, Tolerance

Keywords = ParamSpec("Keywords")
Sizes = Mapping[str, Sequence[int] | Classes | None]


def describe(
    name: str,
    *,
    arguments: Mapping[str, Argument | type] | None = None,
    outputs: Mapping[str, Argument] | None = None,
    reference: Callback | None = None,
    like: object = None,
    fixed: Collection[str] = (),
    tolerance: Tolerance = None,
    verdict: Callback | Verdict | None = None,
    legal: Callback | None = None,
    batch: str | None = None,
    long_axis: str | None = None,
    also_long: tuple[str, str] | None = None,
    contract: type[Contract] | None = None,
    inputs: Sequence[Callback] = (),
    shared_inputs: bool = True,
    sizes: Sizes | None = None,
    shapes: Callback | None = None,
    cost: Callback | None = None,
    shrink: Mapping[str, Callback | None] | None = None,
    priorities: Callback | None = None,
    simpler: Callback | None = None,
    summary: str = "",
) -> Operation:
    """Define an operation, at the top level of a module. Returns its name.

    `arguments` are the target's, in order, and `outputs` what it returns. The right answer is that
    of `reference`, within `tolerance`, or else whatever `verdict` allows. `batch` is the axis of
    independent rows, if there is one. With `like`, an example call of the reference, the rest
    is inferred. docs/adding-an-operation.md explains every keyword.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise SetupError(f"an operation's name should be an identifier, not {name!r}")
    if (reference is None) == (verdict is None):
        raise SetupError(f"{name} needs either a reference or a verdict")
    if not isinstance(inputs, list | tuple) or not all(map(callable, inputs)):
        raise SetupError(f"the inputs of {name} should be a list of functions")
    if contract and not (isinstance(contract, type) and issubclass(contract, Contract)):
        raise SetupError(f"the contract of {name} should derive from kernelfuzz.Contract")
    with plain_torch():
        example = None if like is None or reference is None else example_of(reference, like)
    if inferred := arguments is None:
        if example is None or reference is None:
            raise SetupError(
                f"{name} needs its arguments, or else a reference and an example, as like="
            )
        with plain_torch():
            found = infer(reference, example, [fixed] if isinstance(fixed, str) else fixed)
        arguments, outputs, sizes = found.arguments, found.outputs, {**found.sizes, **(sizes or {})}
        batch, long_axis = found.batch, found.long_axis
    given, returned = resolved(arguments or {}, outputs or {})
    if example:
        if list(example.args) != [one.name for one in given]:
            raise SetupError(
                f"the arguments of {name} should be the example's: {', '.join(example.args)}"
            )
        given = tuple(replace(one, by_name=one.name in example.keywords) for one in given)
        own = FromExample(example, given)
        inputs, shapes = [*inputs, own.the_example], shapes or own.shapes
        tolerance = DERIVED if tolerance is None else tolerance
    if reference:
        device = example.device if example else None
        verdict = Verdict(Reference(reference, tolerance, given, returned, device).judge)
    assert verdict
    judge = verdict.judge if isinstance(verdict, Verdict) else verdict
    classes, usual = _sizes(sizes or {})
    record = Operation(
        name=name,
        summary=summary or ((reference or judge).__doc__ or "your own").strip().partition("\n")[0],
        arguments=given,
        outputs=None if outputs is None else returned,
        batch=batch,
        long_axis=long_axis,
        also_long=also_long,
        contract=contract or (ReferenceContract if reference else Contract),
        legal=legal,
        reference=reference,
        verdict=verdict if isinstance(verdict, Verdict) else Verdict(verdict),
        sizes=classes,
        usual_sizes=usual,
        shapes=shapes,
        inputs=tuple(inputs),
        shared_inputs=shared_inputs,
        cost=cost,
        shrink=shrink or {},
        priorities=priorities,
        simpler=simpler,
        inferred_from=example.args if example and inferred else None,
    )
    _check(record)
    return replace(record, long_axis=_long_axis(record))


def _registering(build: Callable[Keywords, Operation]) -> Callable[Keywords, str]:
    @functools.wraps(build)
    def operation(*args: Keywords.args, **keywords: Keywords.kwargs) -> str:
        record = build(*args, **keywords)
        registry.register(record, sys._getframe(1).f_globals)
        return record.name

    operation.__name__ = operation.__qualname__ = "operation"
    return operation


operation = _registering(describe)


def _sizes(sizes: Sizes) -> tuple[dict[str, Classes | None], Mapping[str, Sequence[int]]]:
    """The classes to draw from, and the sizes that shrinking has to keep to."""
    classes: dict[str, Any] = {}
    flat = {}
    for axis, given in sizes.items():
        if given is None or (len(given) and isinstance(given[0], Sequence)):
            classes[axis] = given
        else:
            flat[axis] = given
    usual = Contract.declare({"sizes": flat}).sizes
    return classes | {axis: (few,) for axis, few in usual.items() if len(few) <= 64}, usual


def _check(op: Operation) -> None:
    sized = [*op.variables, *(a.name for a in op.arguments if a.types == (int,))]
    for axis in (*op.sizes, *op.usual_sizes, *op.shrink, *filter(None, (op.batch, op.long_axis))):
        if axis not in sized:
            raise unknown(f"{op.name} axis", axis, sized or ["none"])
    if op.also_long:
        axis, ids = op.also_long
        caches = [one.axes[0] for one in op.tensors if one.cache]
        if axis not in caches or ids not in (one.name for one in op.tensors):
            raise SetupError(f"also_long of {op.name} should be a cache's first axis, and a tensor")
    if op.batch and op.outputs is None:
        raise SetupError(f"{op.name} has a batch axis, so describe its outputs too")
    for argument in op.arguments if not op.inputs else ():
        if argument.types[0] not in (int, float, bool) and not (
            argument.is_tensor or argument.values
        ):
            raise SetupError(f"{argument.name} needs values to try, or {op.name} needs inputs")


def _long_axis(op: Operation) -> str | None:
    """None, if copies of one row cannot make a batch of gigabytes."""
    if op.filled_axis != op.rows:
        return op.long_axis
    repeatable = all(op.batch in axes.variables_of(one.axes) for one in op.updated) and not any(
        one.is_cumulative or (isinstance(one.role, Index) and one.role.distinct)
        for one in op.tensors
    )
    if not op.batch or op.rows != op.batch or not repeatable:
        return None
    last = axes.variables_of(op.tensors[0].axes[-1:])[:1]
    usual = [axis for axis in last if axis not in (op.batch, *op.sizes, *op.usual_sizes)]
    return op.long_axis or next(iter(usual), None)
