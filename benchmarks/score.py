"""Measures what the fuzzer catches, and whether it accuses a correct kernel.

    python benchmarks/score.py faults [NAME...] [--jobs N] [--device D] [--seconds S]
    python benchmarks/score.py alarms [NAME...] [--jobs N] [--device D] [--seconds S]

Results are added to a file as they come, and the same command goes on from there.
docs/score.md gives the method and the figures.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

STARTED = time.time()
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


def options():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("names", nargs="*", help="only kernels whose operation or name holds one")
    shared.add_argument("--jobs", type=int, default=1, help="kernels at a time")
    shared.add_argument("--device", help="cpu or cuda[:N]; by default the first GPU")
    shared.add_argument("--seconds", type=float, default=math.inf, help="when to stop and report")
    shared.add_argument("--first-seed", type=int, default=0)
    shared.add_argument("--results", type=Path, help="by default build/score/COMMAND-DEVICE.jsonl")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    faults = commands.add_parser("faults", parents=[shared], help="the catalogue of faulty kernels")
    faults.add_argument("--seeds", type=int, default=5, help="how many")
    faults.add_argument("--set", choices=("catalogue", "unseen", "thresholds"), default="catalogue")
    faults.add_argument("--blind", action="store_true", help="without reading the kernels")
    faults.add_argument("--only", choices=("fuzzer", "upstream"))
    faults.add_argument("--largest", type=int, help="elements in an upstream test's batch")
    alarms = commands.add_parser("alarms", parents=[shared], help="the correct kernels")
    alarms.add_argument("--cases", type=int, default=100_000, help="in all")
    alarms.add_argument("--largest", type=int, help="take only cases of so many elements")
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs should be at least 1")
    return given


def main():
    given = options()
    # Each job's process imports this file, and should not import torch before the switch is set.
    from scoring import alarms, faults
    from scoring.jobs import Run

    from kernelfuzz._core.errors import SetupError
    from kernelfuzz._engine.execute.devices import environment, resolve_device

    try:
        device = resolve_device(given.device)
        os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
        # As under xdist, each job leaves the others their share of the cores for compiling.
        os.environ["PYTEST_XDIST_WORKER_COUNT"] = str(given.jobs)
        default = Path("build", "score", f"{given.command}-{device.partition(':')[0]}.jsonl")
        run = Run(device, given.results or default, STARTED + given.seconds)
        run.results.parent.mkdir(parents=True, exist_ok=True)
        lines = {"faults": faults, "alarms": alarms}[given.command].measure(run, given)
    except SetupError as error:
        print(f"score.py: {error}", file=sys.stderr)
        sys.exit(2)
    print(*lines, sep="\n")
    versions = ", ".join(f"{name} {value}" for name, value in environment(device).items())
    print(f"\n{versions}. Results are in {run.results}.")


if __name__ == "__main__":
    main()
