"""Checks that an answer depends on nothing but its input, as far as the contract promises."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.case import PACKED, Args, bits, elements, first_index, tensors
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.operation import sizes
from kernelfuzz._engine.execute.memory import check_untouched, poison, rewrite
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.execute.rewrites import check_rewrites
from kernelfuzz._engine.execute.trial import Trial


def check_state(trial: Trial, args: Args, output: Any) -> None:
    contract, op = trial.contract, trial.bench.op
    rows = sizes(op, args).get(op.rows, 0)
    if contract.deterministic:
        _check_repeats(trial, args, output)
    if trial.filler(trial.layouts):  # the other checks would compare two sizes of batch
        return
    if contract.batch_invariant and rows > 1 and op.separable(args):
        _check_row_alone(trial, args, output, elements(args) % rows or rows - 1)
    if trial.effort <= BRIEF:
        return
    try:
        if contract.graph_capture and trial.bench.device.type == "cuda" and rows:
            _check_graph(trial, args, output)
        check_rewrites(trial, args)
    except Failure as failure:
        failure.fault = replace(failure.fault, thorough=True)
        raise


def _parts(trial: Trial, args: Args, output: Any) -> list[torch.Tensor]:
    return tree_leaves(trial.bench.op.canonical(args, output, trial.contract))


def _difference(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> str | None:
    for number, (one, other) in enumerate(zip(expected, actual, strict=True)):
        if not torch.equal(bits(one), bits(other)):
            differs = bits(one) != bits(other)
            index = first_index(differs)
            name = f"out[{number}]" if len(expected) > 1 else "out"
            return (
                f"{name}{list(index)} is {other[index].item()}, but was {one[index].item()} "
                f"({int(differs.sum())} of {one.numel()} differ)"
            )
    return None


def _change(trial: Trial, expected: list[torch.Tensor], args: Args, output: Any) -> str | None:
    """How `output` differs from an answer that was right. If it is wrong, that is the fault."""
    leaves = tree_leaves(output)
    alike = len(leaves) == len(expected) and all(
        isinstance(leaf, torch.Tensor) and (leaf.shape, leaf.dtype) == (part.shape, part.dtype)
        for leaf, part in zip(leaves, expected, strict=True)
    )
    difference = _difference(expected, _parts(trial, args, output)) if alike else "another dtype"
    if difference:
        trial.bench.op.judge(args, output, trial.contract)
    return difference


def _check_repeats(trial: Trial, args: Args, output: Any) -> None:
    """One more call settles both questions, unless its answer differs."""
    first = _parts(trial, args, output)
    refilled = {}
    for name in tensors(args):
        layout = trial.layouts.get(name, PACKED)
        refilled[name] = replace(layout, fill="high" if layout.fill == "nan" else "nan")
    difference = _change(trial, first, args, trial.call(args, refilled))
    if difference is None:
        return
    for _ in range(4):
        if again := _change(trial, first, args, trial.call(args)):
            raise Failure("unstable", "differs between identical calls", f"repeated, {again}")
    raise Failure("memory", "depends on the padding", f"with other padding, {difference}")


def _check_row_alone(trial: Trial, args: Args, output: Any, row: int) -> None:
    op = trial.bench.op
    alone = next(iter(op.cuts[op.rows](args, torch.tensor([row]))))
    if not trial.takes(alone):
        return
    rows = sizes(op, args)[op.rows]
    together = [part.chunk(rows)[row] for part in _parts(trial, args, output)]
    if difference := _change(trial, together, alone, trial.call(alone)):
        message = f"with row {row} alone, {difference} in the batch"
        raise Failure("unstable", "a row differs alone and in a batch", message, row=row)


def _check_graph(trial: Trial, args: Args, output: Any) -> None:
    """Capture with the rows reversed, allocate in between, and replay with the real input."""
    op = trial.bench.op
    reverse = torch.arange(sizes(op, args)[op.rows]).flip(0)
    other = next(iter(op.cuts[op.rows](args, reverse)))
    graph = torch.cuda.CUDAGraph()
    with trial.laid_out(other, trial.layouts) as placed:
        call = trial.bind(trial.bench.target.function, other, placed)
        with trial.guarded(other, placed):
            captured = _capture(graph, call)
        # These take the place of any scratch that the target freed but the graph still uses.
        canaries = [torch.full((4**n,), 7, device=trial.bench.device) for n in range(4, 11)]
        for _ in range(2):  # the second replay meets whatever state the first one left
            for part in tree_leaves(captured):
                bits(part).fill_(poison("nan", part.dtype))
            for argument in placed:
                rewrite(argument, args[argument.name])
            with trial.guarded(args, placed):
                graph.replay()
            for argument in placed:
                check_untouched(argument)
        replayed = trial.fetched(captured, args)
    if any(bool((canary != 7).any()) for canary in canaries):
        raise Failure("memory", "graph replay writes to freed memory", "a later tensor was changed")
    try:
        difference = _change(trial, _parts(trial, args, output), args, replayed)
        difference = difference if trial.contract.deterministic else None
    except Failure as failure:
        difference = failure.fault.message
    if difference:
        raise Failure("unstable", "graph replay differs from eager", f"replayed, {difference}")


@functools.cache
def _capturing() -> tuple[torch.cuda.Stream, list[torch.cuda.CUDAGraph]]:
    """One stream, and the last graph. The next shares its memory pool, or each would leave one."""
    return torch.cuda.Stream(), []  # type: ignore[no-untyped-call]


def _capture(graph: torch.cuda.CUDAGraph, call: Callable[[], Any]) -> Any:
    # `torch.cuda.graph` would also collect garbage and empty the cache, which takes far longer.
    stream, last = _capturing()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=last[0].pool() if last else None)
        try:
            output = call()
        finally:
            graph.capture_end()
    last[:] = [graph]
    return output
