"""A rule gives the same ball as one kernel as it does step by step.

Without a GPU, the kernel's source is compiled as C++ and run on the host.
"""

import ctypes
import functools
import itertools
import math
import random
import re
import shutil
import subprocess

import pytest
import torch
from core.bounds.hostile import DTYPES, drawer
from core.bounds.references import REFERENCES
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.bounds import arithmetic, casts, choices, functions, fusion
from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.derive import derive
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.bounds.rules import RULES

from helpers import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE == "cpu" and not shutil.which("c++"), reason="needs a compiler"),
]

CUDA_BUILT_INS = """
extern "C" double sqrt(double);
static double rsqrt(double x) { return 1 / sqrt(x); }
static double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
static long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
"""


def host_kernel(folder, code, count, **defaults):
    """Stands in for the jiterator."""
    name, parameters = re.search(r"void (\w+)\((.*)\)", code).groups()
    operands = ", ".join(f"data[{each}][i]" for each in range(len(parameters.split(","))))
    library = set(re.findall(r"::(\w+)", code)) - {"rsqrt"}
    source = "".join(f'extern "C" double {each}(double);' for each in library) + CUDA_BUILT_INS
    source += f"""{code}
    extern "C" void run(long n, double** data) {{
        for (long i = 0; i < n; i++) {name}<double>({operands});
    }}"""
    path = folder / f"{hash(code):x}.so"
    if not path.exists():
        command = ["c++", "-xc++", "-shared", "-fPIC", "-nostdlib", "-o", path, "-", "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
    run = ctypes.CDLL(path).run

    def launch(*tensors, **numbers):
        assert len(tensors) <= 8
        assert all(each.dtype == torch.float64 for each in tensors)
        scalars = (torch.tensor(numbers[each], dtype=torch.float64) for each in defaults)
        inputs = [each.contiguous() for each in torch.broadcast_tensors(*tensors, *scalars)]
        outputs = [torch.empty_like(inputs[0]) for _ in range(count)]
        pointers = [each.data_ptr() for each in inputs + outputs]
        run(ctypes.c_long(inputs[0].numel()), (ctypes.c_void_p * len(pointers))(*pointers))
        return outputs[0] if count == 1 else tuple(outputs)

    return launch


@pytest.fixture(scope="module")
def both_ways(tmp_path_factory):
    """Calls a function step by step, and then with kernels."""
    on_host = functools.partial(host_kernel, tmp_path_factory.mktemp("kernels"))

    def call(function, *args):
        for fuse in (False, True):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(fusion, "_has_kernels", lambda tensor, fuse=fuse: fuse)
                if DEVICE == "cpu":
                    patch.setattr(fusion, "_create_multi_output_jit_fn", on_host)
                yield function(*args)

    return lambda *args: list(call(*args))


def assert_same(one, other):
    torch.testing.assert_close(
        one, other, rtol=1e-6, atol=1e-300, equal_nan=True, check_dtype=False
    )


VALUES = [0, 1e-40, 1e-20, 0.3, 1, 2.5, 90, 460, 7e4, 1e38, 1e39, math.inf]
EDGES = [
    (sign * value, radius)
    for sign in (1, -1)
    for value in VALUES
    for radius in ([0, value / 1000, value * 2 + 0.1] if value < math.inf else [0])
] + [(1, math.nan), (math.nan, 0), (math.nan, math.nan)]
UNARY = "abs exp log log2 log10 log1p sqrt rsqrt sin cos tanh sigmoid erf erfc atan asin acos"
UNARY += " asinh atanh relu"
BINARY = "add sub mul div maximum minimum gt le eq ne"
STEPS = {name: (RULES[name].apply, 1) for name in UNARY.split()}
STEPS |= {name: (RULES[name].apply, 2) for name in BINARY.split()}
STEPS |= {
    "square": (arithmetic.square, 1),
    "cast": (casts.cast, 1),
    "fp8": (lambda step, x: casts.cast(step._replace(dtype=torch.float8_e4m3fn), x), 1),
    "halve": (lambda step, x: arithmetic.mul(step, x, 0.5), 1),
    "gelu": (functions.gelu, 1),
    "clamp": (lambda step, x, y: choices.clamp(step, x, -2.0, y), 2),
    "where": (lambda step, x, y: choices.where(step, RULES["gt"].apply(step, x, y), x, y), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_kernel_agrees_with_its_steps_on_zeros_infinities_and_overflows(name, both_ways):
    apply, arity = STEPS[name]
    edges = torch.tensor([*itertools.product(EDGES, repeat=arity)], dtype=torch.float64)
    balls = [Ball(*each) for each in edges.to(DEVICE).permute(1, 2, 0)]
    step = Step(torch.float16, torch.device(DEVICE), Allowances())
    for operands in (balls, [Ball(each.value) for each in balls]):
        stepwise, fused = both_ways(apply, step, *operands)
        assert (fused.radius is None) == (stepwise.radius is None)
        assert_same(fused.value, stepwise.value)
        assert_same(fused.spread, stepwise.spread)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_has_the_same_bound_with_kernels(name, both_ways):
    reference, maker = REFERENCES[name]
    for seed in range(6):
        args = maker(drawer(random.Random(seed), DTYPES[2], DEVICE), 3, 10)
        stepwise, fused = (
            tree_leaves(each.returned) for each in both_ways(derive, reference, args, {})
        )
        for one, other in zip(stepwise, fused, strict=True):
            assert one.unjudged.equal(other.unjudged)
            assert_same(one.low, other.low)
            assert_same(one.high, other.high)
