"""Checks that the trials are set up right: each kernel agrees with its reference on its example.

    python benchmarks/real_kernels/check.py [PATTERN...]            # such as 'vllm.*'
    python benchmarks/real_kernels/check.py --compile sm_90         # compiles them, without a GPU

They run on a GPU if there is one, and otherwise in the interpreter as a worker has it, with every
address checked. An ordinary test makes these calls. They are no verdict on a kernel.
"""

import argparse
import functools
import os
import sys
import traceback
import warnings
from fnmatch import fnmatch

import torch
from trials import HERE, TRIALS, Trial

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def results(function, examples) -> list[torch.Tensor]:
    """For each example, what it returns, and then its arguments, which it may have updated."""
    found = []
    for example in examples:
        args = [x.to(DEVICE, copy=True) if torch.is_tensor(x) else x for x in example]
        returned = function(*args)
        found += [*(returned if isinstance(returned, tuple) else [returned]), *args]
    return [x for x in found if torch.is_tensor(x)]


def agree(trial: Trial) -> None:
    reference, kernel, _ = trial.functions()
    examples = trial.examples()
    assert_alike(results(kernel, examples), results(reference, examples))


def assert_alike(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == expected.dtype, f"{actual.dtype} should be {expected.dtype}"
        if actual.itemsize == 1:  # a quantiser may round a tie either way, to the next code
            codes = (x.view(torch.int8).int() for x in (actual, expected))
            torch.testing.assert_close(*codes, rtol=0, atol=1)
        else:
            torch.testing.assert_close(actual, expected)


def compiles(trial: Trial, compiled: dict) -> None:
    compiled.clear()
    for example in trial.examples():
        trial.functions()[1](*example)
    assert compiled, "it launches no Triton kernel"


def compiling_for(arch: str):
    sys.path.append(str(HERE.parents[1] / "tests"))
    from cross_compile import compile_instead_of_launching
    from triton.runtime.autotuner import Autotuner

    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # or vLLM turns Triton off
    Autotuner._bench = lambda *args, **kwargs: [0.0]
    compiled = {}
    compile_instead_of_launching(arch, compiled)
    return functools.partial(compiles, compiled=compiled)


def start_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from kernelfuzz._engine.execute.addresses import Interpreter

    Interpreter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--compile", metavar="ARCH")
    options = parser.parse_args()
    chosen = [t for t in TRIALS if any(fnmatch(str(t), p) for p in options.patterns)]
    if not chosen:
        parser.error(f"no trial matches; there are {', '.join(map(str, TRIALS))}")
    warnings.simplefilter("ignore")
    check = compiling_for(options.compile) if options.compile else agree
    if DEVICE == "cpu" and not options.compile:
        start_interpreter()
    failed = 0
    for trial in chosen:
        torch.manual_seed(0)
        try:
            check(trial)
        except Exception:
            failed += 1
            print(f"{trial} fails:\n{traceback.format_exc()}", flush=True)
        else:
            print(f"{trial} passes", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} pass")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
