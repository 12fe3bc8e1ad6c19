"""What a CPU worker adds to Triton's interpreter, against what a GPU is documented to give."""

import math
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import rsqrt as cuda_rsqrt
from triton.language.extra.libdevice import rsqrt
from triton.language.math import rsqrt as math_rsqrt
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._engine.execute.exceptions import explain
from kernelfuzz._engine.execute.interpreter import install

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about inf and NaN
INF, NAN = math.inf, math.nan
TWO = tl.constexpr(2.0)
IN_TORCH_TOO = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("erf", "erfc", "erfinv", "lgamma"),
)


@pytest.fixture(autouse=True)
def installed():
    scope = interpreter._LangPatchScope()
    install(scope.set_attr)
    yield
    scope.restore()


@triton.jit
def _map(out_ptr, pointers, F: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out_ptr + lanes, F(*[tl.load(pointer + lanes) for pointer in pointers]))


def mapped(function, *columns, dtype=torch.float32):
    """`function` of each row of the columns, inside a kernel."""
    columns = [torch.as_tensor(column) for column in columns]
    count, lanes = len(columns[0]), triton.next_power_of_2(len(columns[0]))
    out = torch.empty(lanes, dtype=dtype)
    _map[(1,)](out, tuple(column.repeat(2)[:lanes] for column in columns), function, lanes)
    return out[:count]


def assert_same(actual, expected):
    """Also in the sign of a zero."""
    assert repr(actual.tolist()) == repr(torch.tensor(expected, dtype=actual.dtype).tolist())


def verdict(function, *args, **kwargs):
    with pytest.raises(InterpreterError) as raised:
        function(*args, **kwargs)
    return explain(raised.value, torch.device("cpu"))


@triton.jit
def _through_attributes(x):
    return tl.extra.cuda.libdevice.rsqrt(x) + tl.extra.hip.libdevice.rsqrt(x) - libdevice.rsqrt(x)


@pytest.mark.parametrize("spelling", [rsqrt, cuda_rsqrt, math_rsqrt, _through_attributes])
def test_every_spelling_of_a_function_runs(spelling):
    assert_same(mapped(spelling, [4.0, 0.25, -1, INF]), [0.5, 2, NAN, 0])


@pytest.mark.parametrize("name", IN_TORCH_TOO)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_agrees_with_torch(name, dtype):
    x = torch.tensor([-INF, -100, -1, -0.3, 0, 1e-6, 0.7, 1, 5, 100, INF, NAN], dtype=dtype)
    actual = mapped(getattr(libdevice, name), x, dtype=dtype)
    torch.testing.assert_close(actual, getattr(torch, name)(x.double()).to(dtype), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("round", [[0.5, -2.5, 0.49999997, -0.2, INF]], [1, -3, 0, -0.0, INF]),
        ("rint", [[0.5, -2.5, 1.5]], [0, -2, 2]),
        ("rsqrt", [[0.0, -0.0, 1e-40]], [INF, -INF, INF]),
        ("floor", [[-1e-40, -0.5]], [-0.0, -1]),
        ("saturatef", [[NAN, -3, 0.5, 3]], [0, 0, 0.5, 1]),
        ("fast_dividef", [[1.0, 2.0**127], [2.0, 2.0**127]], [0.5, 0]),
        ("fast_expf", [[0.0, -100]], [1, 0]),
        ("pow", [[NAN, -2.0, -2], [0.0, 3, 0.5]], [1, -8, NAN]),
        ("ldexp", [[3.0], torch.tensor([-1]).int()], [1.5]),
        ("nextafter", [[1.0], [2.0]], [1 + 2**-23]),
        ("cospi", [[1.0, 1e6, -3]], [-1, 1, -1]),
        ("isnan", [[NAN, INF]], [1, 0]),
        ("isinf", [[NAN, -INF]], [0, 1]),
        ("finitef", [[1, INF]], [1, 0]),
        ("signbit", [[-0.0, 0]], [1, 0]),
        ("add_rz", [[1.0], [-(2.0**-100)]], [1 - 2**-24]),
        ("add_ru", [[1.0], [2.0**-100]], [1 + 2**-23]),
        ("mul_rd", [[3e38, -3e38], [2.0, 2]], [torch.finfo().max, -INF]),
        ("int2float_rz", [torch.tensor([2**25 - 1]).int()], [2**25 - 2]),
    ],
)
def test_rounding_and_special_values(name, columns, expected):
    assert_same(mapped(getattr(libdevice, name), *columns), expected)


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("float2int_rn", [[2.5, NAN, 1e10, -INF]], [2, 0, 2**31 - 1, -(2**31)]),
        ("float2uint_ru", [[2.1, -5]], [3, 0]),
        ("llrint", [[2.5, 1e30]], [2, 2**63 - 1]),
        ("float_as_int", [[1.0]], [0x3F800000]),
        ("popc", [torch.tensor([-1, 5]).int()], [32, 2]),
        ("clz", [[0, 1, -1]], [64, 63, 0]),
        ("ffs", [torch.tensor([0, 12, -(2**31)]).int()], [0, 3, 32]),
        ("abs", [[-(2**62) - 1]], [2**62 + 1]),
        ("mulhi", [torch.tensor([-(2**30)]).int(), torch.tensor([12]).int()], [-3]),
    ],
)
def test_integer_results(name, columns, expected):
    assert mapped(getattr(libdevice, name), *columns, dtype=torch.int64).tolist() == expected


@pytest.mark.parametrize("fma", [libdevice.fma, tl.fma])
def test_a_fused_multiply_add_rounds_once(fma):
    x, z = 1 + 2.0**-12, 2.0**-80  # the square lies midway between two floats, and z decides
    assert Fraction(x) ** 2 == 1 + Fraction(2**-11) + Fraction(2**-24)
    assert_same(mapped(fma, [x, x], [x, x], [z, -z]), [1 + 2**-11 + 2**-23, 1 + 2**-11])


@triton.jit
def _to_int32(x):
    return x.to(tl.int32)


def test_a_cast_to_an_integer_saturates():
    actual = mapped(_to_int32, [-1.9, INF, -1e10, NAN], dtype=torch.int32)
    assert actual.tolist() == [-1, 2**31 - 1, -(2**31), 0]


@triton.jit
def _assemble(out_ptr, x, y, ASM: tl.constexpr):
    dtype = out_ptr.dtype.element_ty
    tl.store(out_ptr, tl.inline_asm_elementwise(ASM, "=r,r,r", [x, y], dtype, True, 1))


@pytest.mark.parametrize(
    ("asm", "dtype", "expected"),
    [
        ("tanh.approx.f32 $0, $1;", torch.float32, math.tanh(3)),
        ("div.rz.f32 $0, $2, $1;", torch.float32, 5592405 * 2.0**-15),
        ("cvt.rn.bf16.f32 $0, $1;", torch.bfloat16, 3),
        (
            "{ .reg .f32 t; mul.f32 t, $1, 0fC0000000; ex2.approx.ftz.f32 $0, t; }",
            torch.float32,
            1 / 64,
        ),
        (
            "{ .reg .b16 v; cvt.rn.satfinite.e4m3x2.f32 v, $2, $1; cvt.u32.u16 $0, v; }",
            torch.int32,
            0x7E44,
        ),
    ],
)
def test_inline_asm(asm, dtype, expected):
    out = torch.empty(1, dtype=dtype)
    _assemble[(1,)](out, 3.0, 512.0, asm)
    assert_same(out, [expected])


@triton.jit
def _bessel(x):
    y = libdevice.j0(x)
    return y * x


def test_what_is_missing_is_a_set_up_error_at_its_own_line():
    error = verdict(mapped, _bessel, [1.0])
    assert isinstance(error, SetupError)
    assert "lacks libdevice's __nv_j0f" in str(error)
    assert "y = libdevice.j0(x)" in str(error)

    error = verdict(_assemble[(1,)], torch.empty(1), 3.0, 2.0, "lop3.b32 $0, $1, $2, $2, 0x80;")
    assert isinstance(error, SetupError)
    assert "lacks the inline asm 'lop3.b32" in str(error)
    assert "tl.inline_asm_elementwise(" in str(error)


@triton.jit
def _widths(out_ptr, x, flag, count, wide: tl.float64, default=0.1):
    tl.store(out_ptr, (tl.full((), 1, tl.bfloat16) * x).to(tl.float64))
    tl.store(out_ptr + 1, flag.to(tl.float64))
    tl.store(out_ptr + 2, (count * count).to(tl.float64))
    tl.store(out_ptr + 3, wide)
    tl.store(out_ptr + 4, default.to(tl.float64))


def test_scalar_arguments_have_the_types_of_compiled_code():
    out, single = torch.empty(5, dtype=torch.float64), torch.tensor(0.1).item()
    _widths[(1,)](out, 0.1, True, 2**31, 0.1)
    assert out.tolist() == [single, 1, 2**62, 0.1, single]


def _widen_stride(out_ptr, stride, other):
    tl.store(out_ptr, stride.to(tl.int64) + tl.cast(other, tl.int64))


def test_an_argument_of_one_has_no_methods_as_when_it_is_compiled():
    out, kernel = torch.empty(1, dtype=torch.int64), triton.jit(_widen_stride)
    failure = verdict(kernel[(1,)], out, 1, 2)
    assert isinstance(failure, Failure)
    assert failure.fault.cause.startswith("does not compile when stride is 1, at test_")
    kernel[(1,)](out, 2, 1)
    assert out.item() == 3
    triton.jit(_widen_stride, do_not_specialize=["stride"])[(1,)](out, 1, 1)
    assert out.item() == 2


@triton.jit
def _between(x):
    return (x > 1 and x < 4) or (not x > -1)


@triton.jit
def _clamp(x):
    return min(max(x, 0), 3)


@triton.jit
def _constant_first(x):
    return exp2(TWO * x)


@triton.jit
def _hinted(x):
    tl.extra.cuda.gdc_wait()
    tl.assume(tl.program_id(0) > 0)
    assert tl.program_id(0) > 0
    tl.extra.cuda.gdc_launch_dependents()
    return x


@triton.jit
def _larger_size(a, b):
    return tl.maximum(libdevice.abs(a), libdevice.abs(b))


@triton.jit
def _running_largest_size(x):
    return tl.associative_scan(x, 0, _larger_size)


@triton.jit
def _argmax_of_nan(x):
    return tl.argmax(x * NAN, 0) < 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_between, [0, 1, 1, 0]),
        (_clamp, [0, 0, 2, 3]),
        (_constant_first, [1, 1 / 64, 16, 1024]),
        (_hinted, [0, -3, 2, 5]),
        (_running_largest_size, [0, 3, 3, 5]),
        (_argmax_of_nan, [1, 1, 1, 1]),
    ],
)
def test_a_kernel_means_what_it_means_to_the_compiler(function, expected):
    assert mapped(function, [0.0, -3, 2, 5]).tolist() == expected


@triton.jit
def _accumulate(total_ptr, found_ptr):
    lanes = tl.arange(0, 8)
    found = tl.atomic_add(total_ptr + lanes % 2, tl.full((8,), 1, tl.bfloat16), lanes < 5)
    tl.store(found_ptr + lanes, found, lanes < 5)


def test_bfloat16_atomics_round_after_each_lane():
    total, found = torch.tensor([1, 256]).bfloat16(), torch.empty(5).bfloat16()
    _accumulate[(1,)](total, found)
    assert total.tolist() == [4, 256]
    assert found.tolist() == [1, 256, 2, 256, 3]


@triton.autotune([triton.Config({"VALUE": value}) for value in (7, 8)], key=[])
@triton.jit
def _tuned(out_ptr, VALUE: tl.constexpr):
    tl.store(out_ptr, VALUE)


def test_an_autotuned_kernel_runs_with_its_first_configuration():
    out = torch.empty(1, dtype=torch.int32)
    _tuned[(1,)](out)
    assert out.item() == 7
