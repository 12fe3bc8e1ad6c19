"""The worker's side: load the target, then judge jobs until the parent hangs up."""

import contextlib
import faulthandler
import os
import resource
import sys
import traceback
import warnings
from collections.abc import Collection
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from kernelfuzz._core.case import Args, Case, elements, tensors
from kernelfuzz._core.errors import Failure, Fault, FullDevice, SetupError, one_line
from kernelfuzz._core.imports import import_source
from kernelfuzz._core.outcome import Outcome, Result
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._core.values import preview_output
from kernelfuzz._engine.execute import packing
from kernelfuzz._engine.execute.addresses import Interpreter
from kernelfuzz._engine.execute.checksums import checksum
from kernelfuzz._engine.execute.devices import environment
from kernelfuzz._engine.execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._engine.execute.fences import NoRoom
from kernelfuzz._engine.execute.heartbeat import keep_looking, open_heartbeat
from kernelfuzz._engine.execute.messages import Extra, Job, Ready, Source, Start, send
from kernelfuzz._engine.execute.probe import check_hooks
from kernelfuzz._engine.execute.state import check_state
from kernelfuzz._engine.execute.targets import load_target
from kernelfuzz._engine.execute.trial import Bench, Trial
from kernelfuzz._engine.execute.variants import Variants
from kernelfuzz._ops.catalogue import find_operation

_LARGEST_ANSWER = 2**21  # elements of input, for an output that is sent back whole
# An oracle may allow a CPU more on long sums, so those stay on the device however few they are.
_HOST_ELEMENTS, _HOST_AXIS = 2**14, 2**13


def serve(device: str, channel: int, heartbeat: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection = Connection(channel)
    try:
        bench = _set_up(connection.recv(), torch.device(device), open_heartbeat(heartbeat))
        library = {"library": bench.target.library} if bench.target.library else {}
        send(connection, Ready(bench.target.contract, environment(device) | library))
        variants = Variants()
        while True:
            job, known = connection.recv(), variants.count
            outcome = examine(bench, job)
            send(connection, replace(outcome, compiled=variants.count > known))
    except EOFError:
        return
    except Exception as error:
        send(connection, _as_setup_error(error, device))


def _as_setup_error(error: Exception, device: str) -> SetupError:
    if is_out_of_memory(cause := error.__cause__ or error):
        return FullDevice(f"{device} has too little free memory to start on: {one_line(cause)}")
    if isinstance(error, SetupError):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{frame.filename}:{frame.lineno}"
    return SetupError(f"a check failed to run, at {where}: {one_line(error)}")


def _set_up(start: Start, device: torch.device, heartbeat: np.ndarray) -> Bench:
    os.chdir(start.folder)
    os.environ.update(start.variables)
    sys.path[:] = start.path
    torch.set_num_threads(1)  # the cores belong to the other workers
    warnings.simplefilter("ignore")
    keep_looking(heartbeat)
    interpreter = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        try:
            interpreter = Interpreter()
            check_hooks()
        except (RuntimeError, AttributeError, ImportError) as error:
            raise SetupError(f"the interpreter's checks cannot be installed: {error}") from error
    for source in start.definitions:
        import_source(source)
    packing.receive(start.pickles)
    op = packing.unpack(start.op) if packing.is_packed(start.op) else find_operation(start.op)
    target = load_target(op, start.target, str(device), [*map(find_operation, start.rivals)])
    return Bench(op, target, device, heartbeat, interpreter)


def examine(bench: Bench, job: Job) -> Outcome:
    trial = Trial(bench, job.source.layouts, job.alpha, job.effort, job.patience)
    try:
        args = _expand(bench, job.source)
        if reason := trial.why_outside(args):
            return Outcome(skipped=reason)
        outcome = _judge(trial, args, job.extras)
        unusual = any(layout.kinds() - {"fenced"} for layout in trial.layouts.values())
        if outcome.fault and outcome.fault.kind == "error" and unusual:
            packed = _judge(replace(trial, layouts={}, spent=0), args, job.extras)
            refused = packed.fault is None or packed.fault.cause != outcome.fault.cause
            outcome = replace(packed, refusal=outcome.fault.message if refused else None)
    except NoRoom as error:
        return Outcome(skipped=str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return Outcome(skipped=OUT_OF_MEMORY)
    return replace(outcome, interpreted=trial.steps > 0)


def _expand(bench: Bench, source: Source) -> Args:
    """A small case is made and judged on the host, where a step costs a tenth of a launch."""
    if bench.device.type == "cpu" or bench.op.study or source.size > _HOST_ELEMENTS:
        return source.expand(bench.device)
    args = source.expand(torch.device("cpu"))
    longest = max((size for tensor in tensors(args).values() for size in tensor.shape), default=0)
    return args if longest <= _HOST_AXIS else Case(args).expand(bench.device)


def _judge(trial: Trial, args: Args, extras: Collection[Extra]) -> Outcome:
    op, output = trial.bench.op, None
    trial.outputs = [] if "picture" in extras else None
    try:
        output = trial.call(args)
        first_call = trial.spent
        op.judge(args, output, trial.contract)
        right = _right(trial, args, output, extras)
        check_state(trial, args, output)
        output = None  # it is not what a study's fault is about
        trial.spent = first_call  # a study goes the same way, whichever checks came before it
        if trial.outputs:
            del trial.outputs[1:]
        study = None if trial.filler(trial.layouts) else op.study
        return replace(right, power=study(args, trial) if study else None)
    except Failure as failure:
        fault = failure.fault
        if fault.kind == "crash":  # the device cannot be used any more
            return Outcome(fault)
        return Outcome(
            fault,
            "" if output is None else preview_output(output, fault.row),
            result=Result(checksum(args)) if "checksums" in extras else None,
            picture=_picture(trial, args, fault),
        )


def _right(trial: Trial, args: Args, output: Any, extras: Collection[Extra]) -> Outcome:
    if "checksums" not in extras:
        return Outcome()
    canonical = trial.bench.op.canonical(args, output, trial.contract)
    raw = checksum(output)
    result = Result(checksum(args), raw, raw if canonical is output else checksum(canonical))
    wanted = "answer" in extras and 0 < elements(args) <= _LARGEST_ANSWER
    return Outcome(result=result, answer=(output, canonical) if wanted else None)


def _picture(trial: Trial, args: Args, fault: Fault) -> Picture | None:
    if trial.outputs and fault.kind in ("invalid", "wrong", "distribution"):
        # The output may be anything at all, and a finding must not be lost for want of a picture.
        with contextlib.suppress(Exception):
            return trial.bench.op.picture(args, trial.outputs, trial.contract, fault)
    return None
