"""Ways to drive the engine that the tests share."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from kernelfuzz._core import judging
from kernelfuzz._core.outputs import named
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.examining import examine
from kernelfuzz._engine.execute.messages import BRIEF, Job
from kernelfuzz._engine.execute.targets import Target, load_target
from kernelfuzz._engine.execute.trial import Bench
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA, Budget
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of
from kernelfuzz._report.script import script

ROOT = Path(__file__).parents[1]
MASKS, UNRULY = (str(ROOT / "tests" / "targets" / name) for name in ("masks.py", "unruly.py"))
EXAMPLE = ROOT / "examples" / "my-kernels"
CPU, DEVICE = torch.device("cpu"), resolve_device(None)
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
# One imports Hypothesis, and the other searches torch's objects five times as pytest ends.
_FEWER_PLUGINS = "-p no:hypothesispytest -p no:unraisableexception"


def worker(op, target, device="cpu"):
    """`target` is module:function among the tests' targets, or a registered name."""
    name = f"targets.{target}" if ":" in target else target
    return Worker(find_operation(op), name, resolve_device(device), DEFAULT_ALPHA)


class InProcess:
    """Judges as a worker does, but here. For targets of plain torch that neither crash nor hang."""

    history, compile_seconds = (), 0

    def __init__(self, op, target, **terms):
        """`target` is module:function among the tests' targets, or a function with these terms."""
        self.op = find_operation(op)
        if isinstance(target, str):
            self.target = load_target(self.op, f"targets.{target}", "cpu")
        else:
            self.target = Target(target, contract_of(self.op, terms), None, "")
        self.contract = with_usual_sizes(self.op, self.target.contract)

    def run(self, source, effort=BRIEF, patience=1, extras=()):
        bench = Bench(self.op, self.target, CPU, heartbeat={"beats": 0}, interpreter=None)
        return examine(bench, Job(source, DEFAULT_ALPHA, effort, patience, extras))


def with_usual_sizes(op, contract):
    return replace(contract, sizes={**op.usual_sizes, **contract.sizes})


def reproduce(op, case, target, contract=None, watch=False):
    """Runs a case's reproducer in this process."""
    op = find_operation(op)
    contract = contract or op.contract()
    code = script(op, case, Path("unsaved.json"), f"targets.{target}", contract, watch)
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        exec(code, {})


def judge(op, args, returned, contract=None):
    """The verdict alone. Raises Failure."""
    op = find_operation(op)
    judging.judge(op, args, named(op, args, returned), contract or op.contract())


def specs(op, contract=None, seed=0, pace=stream.CPU):
    op = find_operation(op)
    contract = contract or op.contract(sizes=op.usual_sizes)
    return itertools.chain.from_iterable(stream.specs(op, contract, seed, lambda: pace))


def small_specs(op, contract=None, count=None, largest=2**14):
    """One case of each shape that has at most so many elements."""
    pace = stream.Pace(cases=1, allowance=largest, largest=largest, deepest=BRIEF, thorough=BRIEF)
    return itertools.islice(specs(op, contract, pace=pace), count)


def first_fault(op, target, cases, device="cpu"):
    with worker(op, target, device) as running:
        for spec in itertools.islice(specs(op, running.contract), cases):
            outcome = running.run(spec, effort=spec.effort)
            assert not outcome.skipped
            if outcome.fault:
                return outcome.fault
    return None


def campaign(op, target, corpus, cases=400, device="cpu", **options):
    with worker(op, target, device) as running:
        return fuzz(running, 0, Budget(cases=cases), corpus, **options)


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    # The child is to choose for itself whether it needs the interpreter.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return {**inherited, "PYTHONPATH": path, "PYTEST_ADDOPTS": _FEWER_PLUGINS, **variables}


def python(*args, cwd=ROOT, timeout=600, **variables):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def git(*words, cwd=None):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, *map(str, words)], cwd=cwd, check=True, capture_output=True)


def commit(cwd=None):
    git("add", "-A", cwd=cwd)
    git("commit", "-qm", "change", cwd=cwd)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def read_json(path):
    return json.loads(Path(path).read_text())


def write_case(path, op="top_k_top_p", **args):
    path.write_text(json.dumps({"op": op, "args": args}))
    return path


def mask_args(logits, k=None, p=None):
    return {
        "logits": torch.tensor(logits, dtype=torch.float32),
        "k": None if k is None else torch.tensor(k, dtype=torch.int32),
        "p": None if p is None else torch.tensor(p, dtype=torch.float32),
    }
