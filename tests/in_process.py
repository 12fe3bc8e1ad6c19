"""Runs cases through the worker's checks without a worker, which is far quicker to start."""

import itertools
from dataclasses import replace

import torch

from kernelfuzz._engine.execute.examining import examine
from kernelfuzz._engine.execute.messages import Job
from kernelfuzz._engine.execute.targets import Target
from kernelfuzz._engine.execute.trial import Bench
from kernelfuzz._engine.search import stream
from kernelfuzz._ops import registry
from kernelfuzz._ops.declare import contract_of
from kernelfuzz._ops.define import describe

SMALL = replace(stream.CPU, allowance=2**13, largest=2**15)


def define(name="mine", **description):
    registry.adopt(op := describe(name, **description))
    return op


def outcome(op, function, source, extras=(), effort=1, **terms):
    target = Target(function, contract_of(op, terms), None, "")
    bench = Bench(op, target, torch.device("cpu"), {"beats": 0, "limit": 0}, None)
    return examine(bench, Job(source, 1e-6, effort, 1, extras))


def small_specs(op, count, **terms):
    contract = contract_of(op, terms)
    contract = replace(contract, sizes={**op.usual_sizes, **contract.sizes})
    groups = stream.specs(op, contract, 0, lambda: SMALL)
    return itertools.islice(itertools.chain.from_iterable(groups), count)


def first_failure(op, function, count=120, **terms):
    """The first case that fails and its fault, or None. Most cases have to be judged."""
    judged = 0
    for spec in small_specs(op, count, **terms):
        result = outcome(op, function, spec, effort=spec.effort, **terms)
        if result.fault:
            return spec, result.fault
        judged += not result.skipped
    assert judged > count / 2
    return None
