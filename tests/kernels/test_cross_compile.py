"""The bundled kernels compile for five architectures, within each one's shared memory."""

import os

import pytest

from kernelfuzz._ops.registry import FAMILIES

from helpers import ROOT, python

pytestmark = pytest.mark.slow

CASES = os.environ.get("KERNELFUZZ_COMPILE_CASES", 1)  # `tox -e compile` takes more
WITHOUT_A_KERNEL = ("indexer", "tuned_lookup")  # the first launches those of two others
EVERY_ARCHITECTURE = ("sm_80", "sm_90", "sm_100", "gfx942", "gfx950")
# These are slow to compile, so a run of one case takes only one architecture of each maker.
SLOW = ("block_gemm", "gemm", "mla_decode", "moe_align", "moe_experts", "sparse_mla")
GREEDY = """
from cross_compile import check_each, torch, triton
import triton.language as tl

@triton.jit
def square(ptr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    a = tl.load(ptr + rows[:, None] * DEPTH + depth)
    b = tl.load(ptr + depth[:, None] * ROWS + rows)
    tl.store(ptr + rows[:, None] * ROWS + rows, tl.dot(a, b))

check_each(["sm_90"], lambda: square[(1,)](torch.zeros(1).half(), 128, 512, num_warps=8))
"""


def processes():
    """One takes longer to start than a quick kernel to compile, so those of a family share it."""
    together = {}
    for op, family in FAMILIES.items():
        if op not in WITHOUT_A_KERNEL:
            together.setdefault(op if op in SLOW else family, []).append(op)
    return list(together.values())


@pytest.mark.parametrize("ops", processes(), ids="-".join)
def test_a_kernel_compiles_and_fits(ops):
    wanted = ("sm_90", "gfx942") if ops[0] in SLOW and CASES == 1 else EVERY_ARCHITECTURE
    result = python(ROOT / "tests/cross_compile.py", ",".join(ops), CASES, *wanted, timeout=3600)
    assert result.returncode == 0, result.stderr
    for op, lines in zip(ops, result.stdout.strip().split("\n\n"), strict=True):
        assert {line.split()[0] for line in lines.splitlines()} == set(wanted), op


def test_a_kernel_that_needs_too_much_is_refused(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    result = python(tmp_path / "greedy.py")
    assert (result.returncode, "over the 227 KiB that sm_90 has" in result.stderr) == (1, True)
