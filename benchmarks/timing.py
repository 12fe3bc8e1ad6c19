"""Three ways to time a call, and one measurement of ours beside its peers."""

import functools
import statistics
from dataclasses import dataclass, field

import torch

from kernelfuzz._core.errors import Failure
from kernelfuzz._core.judging import judge
from kernelfuzz._core.outputs import named
from kernelfuzz._ops.catalogue import find_operation

REPEATS = 15
_FLUSH_BYTES = 2**28  # five times Hopper's L2


def _median(call, before):
    times = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        given = before()
        start.record()
        call(given)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def eager(kernel, args):
    """One call on an idle GPU, launch included, with a fresh copy of the first argument."""

    def before():
        copy = args[0].clone()
        torch.cuda.synchronize()
        return copy

    return _median(lambda copy: kernel(copy, *args[1:]), before)


def cold(kernel, args):
    """The GPU's time alone: the call is queued behind writes that also empty the L2."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    return _median(lambda _: kernel(*args), lambda: [flush.zero_() for _ in range(4)])


def replayed(kernel, args, calls=20):
    """A call's share of a CUDA graph that holds several."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            kernel(*args)
    return _median(lambda _: graph.replay(), graph.replay) / calls


@dataclass(frozen=True)
class Measurement:
    work: str
    case: str
    ours: float  # ms, like the rest
    floor: float  # to move the inputs and outputs once, at the speed of a large copy
    extra_mib: float  # at its peak, beyond inputs and outputs
    peers: dict[str, float] = field(default_factory=dict)
    wrong: tuple[str, ...] = ()  # the peers whose output failed the verdict


def _fresh(operation, args):
    """With copies of what a call may change: the first argument, and any that it updates."""
    changed = {operation.positional[0], *(argument.name for argument in operation.updated)}
    pairs = zip(operation.positional, args, strict=True)
    return {name: value.clone() if name in changed else value for name, value in pairs}


def _fault(operation, args, options, passed, output):
    given = dict(zip(operation.positional, args, strict=True)) | (options or {})
    updated = {one.name: passed[one.name] for one in operation.updated if one.name in passed}
    try:
        judge(operation, given, named(operation, given, output) | updated, operation.contract())
    except Failure as failure:
        return failure.fault.message
    return None


def _bytes(values):
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


@functools.cache
def bytes_per_ms():
    large = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return 2 * large.nbytes / cold(torch.clone, [large])


def measure(work, case, op, kernel, args, peers, timer, moved=None, options=None):
    """Every output is judged before it is timed.

    `moved` counts bytes, if not all are read. `options` are those that the kernels are bound to.
    """
    operation = find_operation(op)
    kernel(*_fresh(operation, args).values())
    passed = _fresh(operation, args)
    torch.cuda.reset_peak_memory_stats()
    output = kernel(*passed.values())
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    fault = _fault(operation, args, options, passed, output)
    assert fault is None, f"{work}, {case}: {fault}"
    moved = moved or _bytes(args) + _bytes(output if isinstance(output, tuple) else [output])
    wrong = []
    for name, peer in peers.items():
        passed = _fresh(operation, args)
        if _fault(operation, args, options, passed, peer(*passed.values())):
            wrong.append(name)
    times = {name: timer(peer, args) for name, peer in peers.items()}
    floor = moved / bytes_per_ms()
    return Measurement(work, case, timer(kernel, args), floor, extra / 2**20, times, tuple(wrong))
