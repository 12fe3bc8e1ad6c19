"""The patched interpreter against torch, over every code of the narrow formats."""

import pytest
import torch
import triton
import triton.language as tl

from kernelfuzz._core.case import bits
from kernelfuzz.kernels._interpreter import patched
from kernelfuzz.kernels._interpreter_floats import Builder
from kernelfuzz.kernels._interpreter_hooks import around

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about inf and NaN
FORMATS = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def interpreter():
    with patched():
        yield


def every_code(dtype):
    codes = torch.arange(2 ** (8 * dtype.itemsize))
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def assert_same(actual, expected):
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    assert torch.equal(bits(actual)[~nan], bits(expected)[~nan])


@triton.jit
def _apply(out_ptr, a_ptr, b_ptr, HOW: tl.constexpr, N: tl.constexpr):
    offs = tl.arange(0, N)
    a, b = tl.load(a_ptr + offs), tl.load(b_ptr + offs)
    if HOW == "cast":
        result = a.to(out_ptr.dtype.element_ty)
    elif HOW == "add":
        result = a + b
    elif HOW == "multiply":
        result = a * b
    elif HOW == "negate":
        result = -a
    elif HOW == "less":
        result = (a < b).to(tl.float32)
    elif HOW == "where":
        result = tl.where(a < b, a, 1.5)
    elif HOW == "sum":
        result = tl.sum(a).to(tl.float32) + tl.zeros((N,), tl.float32)
    elif HOW == "argmax":
        result = tl.argmax(a, 0) + tl.zeros((N,), tl.int32)
    else:
        result = tl.cumsum(a)
    tl.store(out_ptr + offs, result)


def apply(how, dtype, a, b=None):
    out = torch.empty(len(a), dtype=dtype)
    _apply[(1,)](out, a, a if b is None else b, how, len(a))
    return out


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("wide", [torch.float32, torch.float16])
def test_widening(dtype, wide):
    assert_same(apply("cast", wide, every_code(dtype)), every_code(dtype).float().to(wide))


@pytest.mark.parametrize("dtype", FORMATS)
def test_rounding_at_and_beside_every_midpoint(dtype):
    values = every_code(dtype).float().nan_to_num(0, 0, 0).sort().values
    middles = values / 2 + values.roll(1) / 2
    points = torch.cat([values, middles, middles.nextafter(values), middles.nextafter(-values)])
    assert_same(apply("cast", dtype, points), points.to(dtype))


def test_fp8_saturates_and_keeps_nan():
    points = torch.tensor([500, torch.inf, -1e9, torch.nan])
    expected = torch.tensor([448, 448, -448, torch.nan]).to(torch.float8_e4m3fn)
    assert_same(apply("cast", torch.float8_e4m3fn, points), expected)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("add", lambda a, b: a + b),
        ("multiply", lambda a, b: a * b),
        ("negate", lambda a, b: torch.where(a == 0, a, -a)),
        ("less", lambda a, b: (a < b).float()),
        ("where", lambda a, b: torch.where(a < b, a, 1.5)),
    ],
)
def test_bfloat16_arithmetic(how, expected):
    a = every_code(torch.bfloat16)
    b = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
    want = expected(a, b)
    torch.testing.assert_close(apply(how, want.dtype, a, b), want, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_reductions_and_integers():
    a = torch.tensor([1, -2, 3, -0.5]).bfloat16()
    assert apply("sum", torch.float32, a)[0] == 1.5
    assert apply("argmax", torch.int32, a)[0] == 2
    assert apply("cumsum", torch.bfloat16, a).tolist() == [1, -1, 2, 1.5]
    assert apply("cast", torch.bfloat16, torch.tensor([1, -7, 257, 259]).int()).tolist() == [
        1,
        -7,
        256,
        260,
    ]


@triton.jit
def _dot(out_ptr, a_ptr):
    offs = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a = tl.load(a_ptr + offs)
    tl.store(out_ptr + offs, tl.dot(a, a))


@pytest.mark.parametrize("dtype", FORMATS)
def test_dot(dtype):
    a, out = (torch.arange(1024).view(32, 32) % 7 - 3).to(dtype), torch.empty(32, 32)
    _dot[(1,)](out, a)
    assert torch.equal(out, a.float() @ a.float())


@triton.jit
def _count(out_ptr, stop):
    total = tl.zeros((), tl.int64)
    for i in range(stop):
        total += ((i - 3) // 2).to(tl.int64)
    tl.store(out_ptr, total)


def test_a_loop_counts_in_integers_that_divide_as_on_a_gpu():
    out = torch.empty(1, dtype=torch.int64)
    _count[(1,)](out, 4)
    assert out.item() == -2


@triton.jit
def _quadruple(out_ptr, narrow, wide: tl.int64):
    tl.store(out_ptr, narrow * 4)
    tl.store(out_ptr + 1, wide * 4)


def test_an_integer_argument_is_as_wide_as_its_annotation():
    out = torch.empty(2, dtype=torch.int64)
    _quadruple[(1,)](out, 2**29, wide=2**29)
    assert out.tolist() == [-(2**31), 2**31]


def test_a_hook_that_triton_lacks_is_an_error():
    with pytest.raises(RuntimeError, match="cannot hook the interpreter of Triton"):
        around(Builder, "create_renamed_load", print)
