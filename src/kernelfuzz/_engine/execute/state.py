"""Checks that an answer depends on nothing but its input, as far as the contract promises."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kernelfuzz._core.case import Args, bits, elements, first_index, tensors, wide
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.judging import Passed, canonical
from kernelfuzz._core.layout import PACKED, rows_before
from kernelfuzz._core.operation import sizes
from kernelfuzz._core.outputs import described
from kernelfuzz._core.slicing import keep
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._engine.execute.huge_batch import rows_of
from kernelfuzz._engine.execute.memory import check_untouched, rewrite
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.execute.poison import poison
from kernelfuzz._engine.execute.races import check_races, check_unwritten_reads
from kernelfuzz._engine.execute.rewrites import check_rewrites
from kernelfuzz._engine.execute.suspicions import Suspicions
from kernelfuzz._engine.execute.trial import Trial


def check_state(trial: Trial, args: Args, answer: Outputs, passed: Passed) -> None:
    contract, op = trial.contract, trial.bench.op
    seen, trial.suspicions = trial.suspicions, Suspicions()
    rows = sizes(op, args).get(op.rows, 0)
    if contract.deterministic:
        _check_repeats(trial, args, answer, passed)
    if rows_before(trial.layouts):  # the other checks would compare two sizes of batch
        return
    row = (elements(args) % rows or rows - 1) if rows > 1 else None
    row = row if row is not None and contract.is_batch_invariant(args) else None
    if row is not None:
        _check_row_alone(trial, args, answer, passed, row)
    check = functools.partial(_check_other, trial, args, answer, passed, row)
    check_races(trial, args, seen, check)
    check_unwritten_reads(trial, args, seen, check)
    if trial.effort <= BRIEF:
        return
    try:
        if contract.graph_capture and trial.bench.device.type == "cuda" and rows:
            _check_graph(trial, args, answer, passed)
        check_rewrites(trial, args)
    except Failure as failure:
        failure.fault = replace(failure.fault, thorough=True)
        raise


def _change(trial: Trial, args: Args, right: Outputs, passed: Passed, other: Outputs) -> str | None:
    """How `other` differs from an answer that was right. If it is wrong, that is the fault."""
    op, contract = trial.bench.op, trial.contract
    kinds = [{n: (t.shape, t.dtype) for n, t in tensors(one).items()} for one in (right, other)]
    difference: str | None = "an output has another shape or dtype"
    if kinds[0] == kinds[1]:
        difference = _difference(
            *(canonical(op, args, a, contract, passed) for a in (right, other))
        )
    if difference:
        trial.judge(args, other)
    return difference


def _check_other(
    trial: Trial, args: Args, right: Outputs, passed: Passed, row: int | None, other: Outputs
) -> None:
    """Another answer has to be right too, and keep the promises, for `row` that of its batch."""
    if not (difference := _change(trial, args, right, passed, other)):
        return
    if trial.contract.deterministic:
        message = f"{difference}, though the contract promises the same bits"
        raise Failure("unstable", "differs between identical calls", message)
    if row is not None:
        _check_row_alone(trial, args, other, passed, row)


def _difference(expected: Outputs, actual: Outputs) -> str | None:
    for name, one in tensors(expected).items():
        if not torch.equal(bits(one), bits(actual[name])):
            differs = bits(one) != bits(actual[name])
            index = first_index(differs)
            now, was = (wide(tensor[index]).item() for tensor in (actual[name], one))
            count = f"{int(differs.sum())} of {one.numel()} differ"
            return f"{name}{list(index)} is {now}, but was {was} ({count})"
    return None


def _check_repeats(trial: Trial, args: Args, answer: Outputs, passed: Passed) -> None:
    """One more call settles both questions, unless its answer differs."""
    refilled = {}
    for name in tensors(args):
        layout = trial.layouts.get(name, PACKED)
        refilled[name] = replace(layout, fill="high" if layout.fill == "nan" else "nan")
    difference = _change(trial, args, answer, passed, trial.call(args, refilled))
    if difference is None:
        return
    for _ in range(4):
        if again := _change(trial, args, answer, passed, trial.call(args)):
            raise Failure("unstable", "differs between identical calls", f"repeated, {again}")
    raise Failure("memory", "depends on the padding", f"with other padding, {difference}")


def _check_row_alone(trial: Trial, args: Args, answer: Outputs, passed: Passed, row: int) -> None:
    op = trial.bench.op
    alone = keep(op, args, op.rows, torch.tensor([row]))
    if not (trial.takes(alone) if op.batch else trial.allows(alone)):
        return
    single, rows = trial.call(alone), sizes(op, args)[op.rows]

    def its_row(batch: Outputs) -> Outputs:
        """An output without the batch axis depends on all the rows, so it is not compared."""
        parts = {}
        for name, tensor in rows_of(op, args, tensors(batch), torch.tensor([row]), op.rows).items():
            if described(op, name) is None and torch.is_tensor(single.get(name)):
                pairs = enumerate(zip(tensor.shape, single[name].shape, strict=False))
                for dim in [dim for dim, (whole, one) in pairs if whole == one * rows > 0][:1]:
                    tensor = tensor.chunk(rows, dim)[row]
            if tensor.shape != batch[name].shape:
                parts[name] = tensor
        return parts

    together = {**single, **its_row(answer)}
    if difference := _change(trial, alone, together, Passed(its_row(passed.specified)), single):
        message = f"with row {row} alone, {difference} in the batch"
        raise Failure("unstable", "a row differs alone and in a batch", message, row=row)


def _check_graph(trial: Trial, args: Args, answer: Outputs, passed: Passed) -> None:
    """Capture with the rows reversed, allocate in between, and replay with the real input."""
    op = trial.bench.op
    other = keep(op, args, op.rows, torch.arange(sizes(op, args)[op.rows]).flip(0))
    other = other if op.batch or trial.allows(other) else args
    graph = torch.cuda.CUDAGraph()
    with trial.laid_out(other, trial.layouts) as placed:
        call = trial.bind(trial.bench.target.function, other, placed)
        with trial.guarded(other, placed):
            returned = _capture(graph, call)
        captured = trial.named(args, placed, returned)
        # These take the place of any scratch that the target freed but the graph still uses.
        canaries = [torch.full((4**n,), 7, device=trial.bench.device) for n in range(4, 11)]
        for _ in range(2):  # the second replay meets whatever state the first one left
            for part in tensors(captured).values():
                bits(part).fill_(poison("nan", part.dtype))
            for argument in placed:
                rewrite(argument, args)
            with trial.guarded(args, placed):
                graph.replay()
            for argument in placed:
                check_untouched(argument)
        replayed = trial.fetched(captured, args)
    if any(bool((canary != 7).any()) for canary in canaries):
        raise Failure("memory", "graph replay writes to freed memory", "a later tensor was changed")
    try:
        difference = _change(trial, args, answer, passed, replayed)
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
