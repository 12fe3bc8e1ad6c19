"""What a seed stands for: a command, a kernel, and what goes wrong around it, and when."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

SIGNALS = ("SIGTERM", "SIGHUP", "SIGINT", "two SIGINTs", "SIGTERM to all")
KILLS = ("worker killed", "fork server killed")
WRITES = ("blocked corpus", "full disk", "closed pipe", "full stdout")
TROUBLES = (*SIGNALS, *KILLS, *WRITES, "command killed")
NAMES = ("first", "second")

KERNELS = """
import ctypes, os, torch, kernelfuzz
from targets.masks import reference

def _call(name, logits, k, p):
    fails = {kernel!r} != "right" and k is not None
    with open("calls", "a") as log:
        log.write(f"{{name}} {{os.getpid()}} {{'fails' if fails else 'passes'}}\\n")
    if fails and {kernel!r} == "crashes":
        ctypes.string_at(0)
    return logits[:0] if fails else reference(logits, k, p)

small = kernelfuzz.target("top_k_top_p", sizes={{"V": [2, 3, 4], "B": [1, 2]}}, layouts=())

@small
def first(logits, k, p):
    return _call("first", logits, k, p)

@small
def second(logits, k, p):
    return _call("second", logits, k, p)
"""
SUITE = """
import pytest
from kernelfuzz._engine.search.budget import BUDGETS, Budget
BUDGETS["default"] = Budget(cases=8)

@pytest.mark.parametrize("name", ["first", "second"])
def test_mask(fuzz, name):
    fuzz("top_k_top_p", f"kernels_here.py:{name}")
"""
ENTRY = """
[tool.kernelfuzz.targets.{0}]
op = "top_k_top_p"
target = "kernels_here.py:{0}"
"""


@dataclass(frozen=True)
class Scenario:
    front: str  # run, gate or pytest
    kernel: str  # right, wrong or crashes
    trouble: str
    after_calls: int  # of the kernel, and then
    delay: float = 0
    xdist: bool = False
    seed: int = 0

    @property
    def words(self):
        workers = ["-n", "2"] if self.xdist else []
        if self.front == "pytest":
            options = [f"--fuzz-seed={self.seed}", "--fuzz-device=cpu", "--fuzz-json=r.json"]
            return [*options, "--junit-xml=r.xml", "-pno:cacheprovider", *workers]
        options = ["--seed", str(self.seed), "--device", "cpu", "--json", "r.json"]
        if self.front == "gate":
            return ["gate", "--all", "--time", "0.1", "--junit", "r.xml", *options, *workers]
        return ["run", "top_k_top_p", "--target", "kernels_here.py:first", "--cases", "8", *options]

    def lay_out(self, folder: Path):
        (folder / "kernels_here.py").write_text(KERNELS.format(kernel=self.kernel))
        (folder / "test_mask.py").write_text(SUITE)
        (folder / "pyproject.toml").write_text("".join(map(ENTRY.format, NAMES)))
        (folder / "calls").touch()
        (folder / "corpora").mkdir()
        (shipped := folder / "shipped" / "top_k_top_p").mkdir(parents=True)
        for number in range(3):
            case = {"op": "top_k_top_p", "args": {"logits": [[number, 5, 7]], "k": [1]}}
            (shipped / f"{number}.json").write_text(json.dumps(case))
        if self.trouble == "blocked corpus":
            (folder / "corpora" / "top_k_top_p").touch()


def scenario_of(seed):
    draw = random.Random(seed)
    xdist = seed % 100 == 49  # it starts five interpreters, which costs as much as 30 other runs
    front = draw.choice(("gate", "pytest") if xdist else ("run", "gate", "pytest"))
    # What pytest does without a stdout is its own affair.
    troubles = [t for t in TROUBLES if front != "pytest" or t not in ("closed pipe", "full stdout")]
    kernel = draw.choices(("right", "wrong", "crashes"), (3, 6, 1))[0]
    after_calls = int(draw.expovariate(1 / 8))
    return Scenario(
        front, kernel, draw.choice(troubles), after_calls, draw.random() / 20, xdist, seed
    )


# Each of these loses a finding, invents one or leaves a process unless it is handled on purpose.
NAMED = {
    "gate-sigterm": Scenario("gate", "wrong", "SIGTERM", 2),
    "gate-xdist-sigterm": Scenario("gate", "wrong", "SIGTERM", 3, xdist=True),
    "pytest-sigterm": Scenario("pytest", "wrong", "SIGTERM", 3),
    "pytest-xdist-sigterm": Scenario("pytest", "wrong", "SIGTERM", 4, xdist=True),
    "sighup": Scenario("run", "wrong", "SIGHUP", 4),
    "two-sigints": Scenario("run", "wrong", "two SIGINTs", 4),
    "worker-killed": Scenario("run", "right", "worker killed", 2),
    "server-killed": Scenario("run", "right", "fork server killed", 2),
    "blocked-corpus": Scenario("gate", "wrong", "blocked corpus", 0),
    "closed-pipe": Scenario("run", "right", "closed pipe", 1),
    "full-stdout": Scenario("gate", "wrong", "full stdout", 0),
}
