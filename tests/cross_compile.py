"""Compiles a bundled kernel for a GPU that need not be there: cross_compile.py OP ARCH CASES.

It runs as a process of its own, because the interpreter and the compiler cannot share one.
Prints each variant's name and bytes of shared memory.
"""

import contextlib
import itertools
import os
import sys
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelfuzz._adapters import adapters
from kernelfuzz._execute.memory import place
from kernelfuzz._generate import stream
from kernelfuzz._operations import find_operation
from kernelfuzz.kernels import _runtime


def compile_instead_of_launching(arch, compiled):
    target = (
        GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch), 32)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **{**kwargs, "warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    _runtime.launching_on = lambda device: contextlib.nullcontext()


def main(name, arch, cases):
    compiled = {}
    compile_instead_of_launching(arch, compiled)
    op, adapter = find_operation(name), adapters(name)["bundled"]
    groups = stream.drafts(op, adapter.contract, 0, lambda: stream.CPU)
    for draft in itertools.islice((group[0] for group in groups if group), int(cases)):
        args = dict(draft.expand(torch.device("cpu")))
        with contextlib.ExitStack() as cleanup:
            for key, value in args.items():
                if isinstance(value, torch.Tensor):
                    args[key] = place(key, value, draft.layouts[key], True, cleanup).view
            adapter.function(**args)
    for kernel in compiled.values():
        print(kernel.name, kernel.metadata.shared)
    return compiled


if __name__ == "__main__":
    main(*sys.argv[1:])
