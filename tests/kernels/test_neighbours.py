"""A user's own Triton kernels behave the same, whether or not a bundled kernel has run."""

import pytest

from helpers import python

pytestmark = pytest.mark.slow

SCRIPT = """
import inspect, os, torch, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

torch.cuda.is_available = lambda: False

def everything():
    modules = [tl, tl.core, tl.math, interpreter, triton.runtime.jit, triton.runtime.autotuner]
    classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
    owners = [*modules, *classes, interpreter.interpreter_builder]
    found = {
        (id(owner), name): id(value)
        for owner in owners
        for name, value in inspect.getmembers_static(owner)
        if name not in ("grid_dim", "grid_idx", "__annotations__")  # any launch leaves these
    }
    caches = dict(interpreter.InterpretedFunction.rewritten_fn)
    return found, caches, dict(os.environ), triton.knobs.runtime.interpret

def run_bundled():
    before = everything()
    from kernelfuzz.kernels.top_k_top_p import top_k_top_p
    assert everything() == before, "importing changed Triton"
    masked = top_k_top_p(torch.tensor([[2.0, 1, 0]]), torch.tensor([2]).int(), None)
    assert masked.tolist() == [[2, 1, -torch.inf]]
    assert everything() == before, "launching changed Triton"

def own(out_ptr):
    total = tl.sum(tl.arange(0, 4))
    for i in range(4):
        total += (i - 3) // 2
    tl.store(out_ptr, total)
"""


def run(tmp_path, code, **variables):
    (tmp_path / "script.py").write_text(SCRIPT + code)
    done = python(str(tmp_path / "script.py"), **variables)
    assert done.returncode == 0, done.stderr


def test_a_users_kernel_still_compiles(tmp_path):
    code = """
run_bundled()
source = triton.compiler.ASTSource(triton.jit(own), {"out_ptr": "*i32"})
assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    run(tmp_path, code, TRITON_CACHE_DIR=str(tmp_path / "cache"))


def test_a_users_interpreted_kernel_gives_what_it_gave_before(tmp_path):
    code = """
before, after = torch.zeros(2, 1, dtype=torch.int32)
triton.jit(own)[(1,)](before)
run_bundled()
interpreter.InterpretedFunction.rewritten_fn.clear()
triton.jit(own)[(1,)](after)
assert before == after == 2  # Python's division; the patched interpreter gives a GPU's 4
"""
    run(tmp_path, code, TRITON_INTERPRET="1")
