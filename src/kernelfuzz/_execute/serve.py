"""The worker's side: load the target, then judge jobs until the parent hangs up."""

import faulthandler
import os
import resource
import sys
import traceback
import warnings
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch

from kernelfuzz._case import Args
from kernelfuzz._errors import Failure, SetupError, one_line
from kernelfuzz._execute.addresses import Interpreter
from kernelfuzz._execute.devices import environment
from kernelfuzz._execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._execute.fences import NoRoom
from kernelfuzz._execute.messages import Job, Outcome, Ready, Start, send
from kernelfuzz._execute.probe import check_hooks
from kernelfuzz._execute.pulse import keep_looking, open_pulse
from kernelfuzz._execute.state import check_state
from kernelfuzz._execute.trial import Bench, Trial
from kernelfuzz._operations import find_operation
from kernelfuzz._report.values import preview_output
from kernelfuzz._targets import load_target


def serve(device: str, channel: int, pulse: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection = Connection(channel)
    try:
        bench = _set_up(connection.recv(), torch.device(device), open_pulse(pulse))
        library = {"library": bench.target.library} if bench.target.library else {}
        send(connection, Ready(bench.target.contract, environment(device) | library))
        while True:
            send(connection, examine(bench, connection.recv()))
    except EOFError:
        return
    except SetupError as error:
        send(connection, error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{frame.filename}:{frame.lineno}"
        send(connection, SetupError(f"a check failed to run, at {where}: {one_line(error)}"))


def _set_up(start: Start, device: torch.device, pulse: np.ndarray) -> Bench:
    os.chdir(start.folder)
    os.environ.update(start.variables)
    sys.path[:] = start.path
    torch.set_num_threads(1)  # the cores belong to the other workers
    warnings.simplefilter("ignore")
    keep_looking(pulse)
    interpreter = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        try:
            interpreter = Interpreter()
            check_hooks()
        except (RuntimeError, AttributeError, ImportError) as error:
            raise SetupError(f"the interpreter's checks cannot be installed: {error}") from error
    op = find_operation(start.op)
    target = load_target(op, start.target, str(device), [*map(find_operation, start.rivals)])
    return Bench(op, target, device, pulse, interpreter)


def examine(bench: Bench, job: Job) -> Outcome:
    trial = Trial(bench, job.source.layouts, job.alpha, job.effort, job.patience)
    try:
        args = job.source.expand(bench.device)
        if reason := trial.why_outside(args):
            return Outcome(skipped=reason)
        outcome = _judge(trial, args)
        unusual = any(layout.kinds() - {"fenced"} for layout in trial.layouts.values())
        if outcome.fault and outcome.fault.kind == "error" and unusual:
            packed = _judge(replace(trial, layouts={}, spent=0), args)
            refused = packed.fault is None or packed.fault.cause != outcome.fault.cause
            outcome = replace(packed, refusal=outcome.fault.message if refused else None)
    except NoRoom as error:
        return Outcome(skipped=str(error))
    except torch.OutOfMemoryError:
        return Outcome(skipped=OUT_OF_MEMORY)
    return replace(outcome, interpreted=trial.steps > 0)


def _judge(trial: Trial, args: Args) -> Outcome:
    op, output = trial.bench.op, None
    try:
        output = trial.call(args)
        first_call = trial.spent
        op.judge(args, output, trial.contract)
        check_state(trial, args, output)
        output = None  # it is not what a study's fault is about
        trial.spent = first_call  # a study goes the same way, whichever checks came before it
        return Outcome(power=op.study(args, trial) if op.study else None)
    except Failure as failure:
        lost = output is None or failure.fault.kind == "crash"
        return Outcome(failure.fault, "" if lost else preview_output(output, failure.fault.row))
