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
import warnings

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
    pytest.mark.filterwarnings("error:bounds are derived step by step"),
    pytest.mark.skipif(DEVICE == "cpu" and not shutil.which("c++"), reason="needs a compiler"),
]

CUDA_BUILT_INS = """
extern "C" double sqrt(double);
static double rsqrt(double x) { return 1 / sqrt(x); }
static double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
static long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
"""


class Host:
    """Stands in for the jiterator. To save time, it compiles all that it has been given at once."""

    def __init__(self, folder):
        self.folder, self.waiting, self.loaded = folder, set(), {}
        self.ready = False  # until then each launch fails, so that the rule runs step by step

    def launcher(self, code, name, count):
        self.waiting.add(code)
        return functools.partial(self.launch, code, count)

    def launch(self, code, count, tensors, numbers):
        assert self.ready
        assert len(tensors) <= 8
        assert all(each.dtype == torch.float64 for each in tensors)
        if code not in self.loaded:
            self.compile()
        scalars = (torch.tensor(each, dtype=torch.float64) for each in numbers.values())
        inputs = [each.contiguous() for each in torch.broadcast_tensors(*tensors, *scalars)]
        outputs = [torch.empty_like(inputs[0]) for _ in range(count)]
        pointers = [each.data_ptr() for each in inputs + outputs]
        data = (ctypes.c_void_p * len(pointers))(*pointers)
        self.loaded[code](ctypes.c_long(inputs[0].numel()), data)
        return outputs[0] if count == 1 else tuple(outputs)

    def compile(self):
        codes, self.waiting = list(self.waiting), set()
        library = set(re.findall(r"::(\w+)", "".join(codes))) - {"rsqrt"}
        source = "".join(f'extern "C" double {each}(double);' for each in library) + CUDA_BUILT_INS
        for number, code in enumerate(codes):
            name, parameters = re.search(r"void (\w+)\((.*)\)", code).groups()
            operands = ", ".join(f"data[{each}][i]" for each in range(parameters.count(",") + 1))
            source += f"""namespace own{number} {{ {code}
            extern "C" void run{number}(long n, double** data) {{
                for (long i = 0; i < n; i++) {name}<double>({operands});
            }} }}"""
        path = self.folder / f"{hash(source):x}.so"
        command = ["c++", "-xc++", "-shared", "-fPIC", "-nostdlib", "-o", path, "-", "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        compiled = ctypes.CDLL(path)
        self.loaded |= {code: compiled[f"run{number}"] for number, code in enumerate(codes)}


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


def on_edges(name):
    apply, arity = STEPS[name]
    edges = torch.tensor([*itertools.product(EDGES, repeat=arity)], dtype=torch.float64)
    balls = [Ball(*each) for each in edges.to(DEVICE).permute(1, 2, 0).contiguous()]
    step = Step(torch.float16, torch.device(DEVICE), Allowances())
    return apply(step, *balls), apply(step, *(Ball(each.value) for each in balls))


def bounds_of(name):
    reference, maker = REFERENCES[name]
    calls = (maker(drawer(random.Random(seed), DTYPES[2], DEVICE), 3, 10) for seed in range(6))
    return tree_leaves([derive(reference, args, {}).returned for args in calls])


@pytest.fixture(scope="module")
def stepwise(tmp_path_factory):
    """The results without kernels. Afterwards, kernels are used."""
    host = Host(tmp_path_factory.mktemp("kernels"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "COMPILER", fusion.Compiler(enabled=False))
        if DEVICE == "cpu":
            patch.setattr(fusion, "_has_kernels", lambda tensor: True)
            patch.setattr(fusion, "_launcher", host.launcher)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            balls = {name: on_edges(name) for name in STEPS}
            bounds = {name: bounds_of(name) for name in REFERENCES}
        host.ready = fusion.COMPILER.enabled = True
        yield {on_edges: balls, bounds_of: bounds}


@pytest.mark.parametrize("name", STEPS)
def test_a_kernel_agrees_with_its_steps_on_zeros_infinities_and_overflows(name, stepwise):
    for one, other in zip(stepwise[on_edges][name], on_edges(name), strict=True):
        assert (one.radius is None) == (other.radius is None)
        assert_same(one.value, other.value)
        assert_same(one.spread, other.spread)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_has_the_same_bound_with_kernels(name, stepwise):
    for one, other in zip(stepwise[bounds_of][name], bounds_of(name), strict=True):
        assert one.unjudged.equal(other.unjudged)
        assert_same(one.low, other.low)
        assert_same(one.high, other.high)


def test_a_compiler_that_fails_is_not_tried_again_and_its_time_is_counted(monkeypatch):
    def launch(tensors, numbers):
        launches.append(tensors)
        if len(launches) > 1:
            raise RuntimeError("nvrtc: error: failed to open libnvrtc-builtins.so")
        return tensors[0] * 2

    launches, x, double = [], torch.ones(2, dtype=torch.float64), fusion.fused(lambda x: x * 2)
    monkeypatch.setattr(fusion, "_LAUNCH_SECONDS", 0)
    monkeypatch.setattr(fusion, "_launcher", lambda *args: launch)
    monkeypatch.setattr(fusion, "COMPILER", fusion.Compiler(enabled=True))
    monkeypatch.setattr(fusion, "_has_kernels", lambda tensor: fusion.COMPILER.enabled)
    with pytest.warns(UserWarning, match="step by step.*libnvrtc"):
        assert [double(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert len(launches) == 2
    assert fusion.COMPILER.seconds > 0
