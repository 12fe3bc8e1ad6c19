"""The assertions of a reproducer, as they follow from an operation's verdict."""

import sys
from functools import partial

import torch

from kernelfuzz._core import judging
from kernelfuzz._core.callbacks import name_of, parameters
from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import locate, source_of
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outputs import declared
from kernelfuzz._core.values import literal
from kernelfuzz._core.verdict import Range

_CHECK = '''
def check(name, got, low, high=None, where=None):
    """Each element that is specified lies from `low` to `high`, or is NaN as they are."""
    got = got.double() if got.is_floating_point() else got.long()
    ends = (torch.as_tensor(end, device=device) for end in (low, low if high is None else high))
    low, high = (end.double() if end.is_floating_point() else end.long() for end in ends)
    right = ((got >= low) & (got <= high)) | (got.isnan() & low.isnan())
    off = ~right & (~low.isnan() if where is None else torch.as_tensor(where, device=device))
    if off.any():
        at = tuple(off.nonzero()[0].tolist())
        low, high = (end.expand(got.shape)[at].item() for end in (low, high))
        raise AssertionError(f"{name}{list(at)} is {got[at].item()}, not from {low} to {high}")

'''


def checks(op: Operation, args: Args, contract: Contract) -> str:
    """For a script that has `out`, and the updated arguments in `before` and `after`."""
    usual = partial(_usual_checks, op, args, contract)
    if op.verdict.script:
        own: str = judging.ask(op.verdict.script, args, {}, contract, usual_checks=usual)
        return own
    return usual()


def _usual_checks(op: Operation, args: Args, contract: Contract) -> str:
    lines, values = [_CHECK], _outputs(op, args)
    for argument in (a for a in op.updated if a.written and args.get(a.name) is not None):
        assert argument.written
        name, mask = argument.name, judging.written(argument.written, args, argument.name)
        stays = f"before[{name!r}], where={_tensor(~mask)}"
        lines.append(f"check({name!r}, after[{name!r}], {stays})  # what has to stay as it was")
    if judging.sees_outputs(op, args):
        return "\n".join([*lines, _by_the_verdict(op, args, contract, values)])
    lines.append("# By the operation's verdict, with the error that rounding can explain.")
    for right in judging.right_ranges(op, args, {}, contract):
        lines += _by_range(right, values.get(right.output, right.output))
    return "\n".join(lines)


def _outputs(op: Operation, args: Args) -> dict[str, str]:
    """An expression for each."""
    names = [output.name for output in declared(op, args)]
    returned = {name: f"out[{n}]" if len(names) > 1 else "out" for n, name in enumerate(names)}
    return returned | {argument.name: f"after[{argument.name!r}]" for argument in op.updated}


def _tensor(values: torch.Tensor) -> str:
    dtype = values.dtype if values.dtype in (torch.float64, torch.bool) else None
    dtype = dtype or (torch.float32 if values.is_floating_point() else torch.int64)
    return f"torch.tensor({literal(values)}, dtype={dtype}).view({list(values.shape)})"


def _by_range(right: Range, value: str) -> list[str]:
    low = torch.as_tensor(right.low)
    ends = [low] if right.high is None or low.equal(right.high) else [low, right.high]
    parts = [value if right.rows is None else f"{value}[{right.rows.start}:{right.rows.stop}]"]
    lines = [f"assert {parts[0]}.shape == {tuple(low.shape)}"] * (right.expected is not None)
    parts += [_tensor(_shortened(end)) for end in ends]
    parts += [] if right.where is None else [f"where={_tensor(right.where)}"]
    return [*lines, f"check(\n    {right.output!r},", *(f"    {part}," for part in parts), ")"]


def _shortened(end: torch.Tensor) -> torch.Tensor:
    """Rounding to fp32 keeps its order with every float that an output can hold, though not with
    every large integer."""
    return end.float() if end.is_floating_point() and not (end.abs() > 2**24).any() else end


def _by_the_verdict(op: Operation, args: Args, contract: Contract, values: dict[str, str]) -> str:
    """Its ranges depend on the answer, so the script has to ask it again."""
    judge, name = op.verdict.judge, name_of(op.verdict.judge)
    module = sys.modules.get(getattr(judge, "__module__", ""))
    if getattr(module, name, None) is not judge:
        raise SetupError(f"a script needs the verdict of {op.name} at the top level of a module")
    folders, module_name = locate(source_of(vars(module)))
    given = {n: f"before.get({n!r}, {n})" if n in values else n for n in args}
    everything = "{" + ", ".join(f"{n!r}: {value}" for n, value in given.items()) + "}"
    terms = ", ".join(f"{term}={value!r}" for term, value in vars(contract).items())
    available = {"args": everything, "outputs": "outputs"}
    available |= {"contract": f"__import__('types').SimpleNamespace({terms})"}
    available |= {n: f"outputs[{n!r}]" for n in (*values, "out")} | given
    call = ", ".join(f"{n}={available[n]}" for n in parameters(judge) if n in available)
    outputs = ", ".join(f"{n!r}: {value}" for n, value in (values or {"out": "out"}).items())
    return f"""\
import importlib
import sys

sys.path[:0] = {list(map(str, folders))!r}
outputs = {{{outputs}}}
judged = getattr(importlib.import_module({module_name!r}), {name!r})({call})
for right in [judged] if hasattr(judged, "low") else judged or ():
    got = outputs[right.output] if right.rows is None else outputs[right.output][right.rows]
    check(right.output, got, right.low, right.high, right.where)
"""
