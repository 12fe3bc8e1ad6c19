"""Compiles bundled kernels for GPUs that need not be there: cross_compile.py OP,OP CASES [ARCH...].

It runs as a process of its own, because the interpreter and the compiler cannot share one. Prints
each variant's architecture, name and bytes of shared memory, and fails if one is over its limit.
"""

import contextlib
import itertools
import multiprocessing
import os
import sys
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from kernelfuzz._core.operation import as_call
from kernelfuzz._core.sharing import allocations
from kernelfuzz._engine.execute.memory import place
from kernelfuzz._engine.search import stream
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.kernels import _runtime

CPU = torch.device("cpu")
# The most that one block may have, in KiB. Triton compiles a kernel that needs more all the same.
SHARED_MEMORY = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx942": 64, "gfx950": 160}
# By operation, the others whose kernels it launches as they are. Their own runs compile those.
BORROWED = {"moe_experts": ("moe_align", "quantize")}


def compile_instead_of_launching(arch, compiled):
    amd = arch.startswith("gfx")
    target = GPUTarget("hip", arch, 64) if amd else GPUTarget("cuda", int(arch[3:]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        if self.fn.__module__.rpartition(".")[2] in BORROWED.get(" ".join(sys.argv[1:2]), ()):
            return
        kernel = run(self, *args, **{**kwargs, "warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    _runtime.launching_on = lambda device: contextlib.nullcontext()


def check(arch, launch):
    compiled = {}
    compile_instead_of_launching(arch, compiled)
    launch()
    for kernel in compiled.values():
        print(arch, kernel.name, kernel.metadata.shared, flush=True)
        if kernel.metadata.shared > SHARED_MEMORY[arch] * 1024:
            sys.exit(f"{kernel.name} is over the {SHARED_MEMORY[arch]} KiB that {arch} has")


def check_each(architectures, launch):
    """Each in a fork, as Triton and the kernels remember what they run on."""
    triton_key()  # hashing Triton's library takes over a second, so the forks share the result
    failed = False
    for arch in architectures:
        child = multiprocessing.get_context("fork").Process(target=check, args=(arch, launch))
        child.start()
        child.join()
        failed |= child.exitcode != 0
    if failed:
        sys.exit(1)


def launcher(name, cases, cleanup):
    op, adapter = find_operation(name), adapters(name)["bundled"]
    groups = stream.specs(op, adapter.contract, 0, lambda: stream.CPU)
    specs = (group[0] for group in groups if group and group[0].shape.get(op.rows, 1))
    # The largest tiles need the most memory, so the largest of many shapes come first.
    pool = sorted(itertools.islice(specs, 2 * cases + 14), key=lambda spec: -spec.size)
    chosen = pool[: -(-cases // 2)] + pool[len(pool) - cases // 2 :]
    calls = []
    for spec in chosen:
        args = dict(spec.expand(CPU))
        for allocation in allocations(op, args, spec.layouts):
            args |= place(allocation, (), cleanup, CPU).arguments()
        calls.append(as_call(op.arguments, args))

    def launch():
        for positional, keywords in calls:
            adapter.function(*positional, **keywords)

    return launch


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    for name in sys.argv[1].split(","):
        with contextlib.ExitStack() as cleanup:
            check_each(sys.argv[3:] or SHARED_MEMORY, launcher(name, int(sys.argv[2]), cleanup))
        print(flush=True)
