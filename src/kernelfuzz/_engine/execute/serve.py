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

from kernelfuzz._core.bounds.fusion import COMPILER
from kernelfuzz._core.errors import FullDevice, SetupError, one_line
from kernelfuzz._core.imports import import_source
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._core.trace import Trace
from kernelfuzz._engine.execute import packing
from kernelfuzz._engine.execute.addresses import Interpreter
from kernelfuzz._engine.execute.autotuning import Tuning
from kernelfuzz._engine.execute.devices import environment
from kernelfuzz._engine.execute.examining import examine
from kernelfuzz._engine.execute.heartbeat import keep_looking, open_heartbeat
from kernelfuzz._engine.execute.making import Maker
from kernelfuzz._engine.execute.messages import Job, Ready, Start, send
from kernelfuzz._engine.execute.probe import check_hooks
from kernelfuzz._engine.execute.targets import load_target
from kernelfuzz._engine.execute.trace.tracer import Tracer
from kernelfuzz._engine.execute.trial import Bench
from kernelfuzz._engine.execute.variants import Variants
from kernelfuzz._ops import registry
from kernelfuzz._ops.catalogue import bundled_operation, find_operation


def serve(channel: int, heartbeat: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, device = Connection(channel), "the device"
    try:
        device = (start := connection.recv()).device
        bench = _set_up(start, torch.device(device), open_heartbeat(heartbeat))
        library = {"library": bench.target.library} if bench.target.library else {}
        send(connection, Ready(bench.target.contract, environment(device) | library))
        variants, tracer, tuning = Variants(), Tracer(), Tuning(bench.heartbeat)
        traced = replace(bench.target, function=tracer.traced(bench.target.function))
        bench, maker = replace(bench, target=traced), Maker(bench.op, bench.device)
        while True:
            job, spent = connection.recv(), COMPILER.seconds
            outcome = _examine(bench, job, maker, tracer, tuning)
            seconds = COMPILER.seconds - spent
            send(connection, replace(outcome, compile_seconds=seconds, variants=variants.take()))
    except EOFError:
        return
    except Exception as error:
        send(connection, _as_setup_error(error, device))


def _examine(bench: Bench, job: Job, maker: Maker, tracer: Tracer, tuning: Tuning) -> Outcome:
    """Starts again whenever a configuration turns out to be one that the tuner passes over."""
    tuning.begin(job.source.configs)
    unfit = None
    while unfit != tuning.unfit:
        unfit, trace = set(tuning.unfit), Trace() if "trace" in job.extras else None
        tracer.trace = trace
        outcome = examine(bench, job, None if unfit else maker)
    if trace:
        trace.offered = tuning.offered
        trace.tried = {*tuning.used.items(), *tuning.unfit}
    return replace(outcome, trace=trace, configs=tuning.used)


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
    if packing.is_packed(start.op):
        registry.adopt(op := packing.unpack(start.op))
    else:
        op = (bundled_operation if start.bundled else find_operation)(start.op)
    target = load_target(op, start.target, str(device), [*map(find_operation, start.rivals)])
    return Bench(op, target, device, heartbeat, interpreter)
