"""Where an exception out of a target is put, and what advice comes with it."""

import inspect

import pytest
import torch
from triton.runtime.errors import InterpreterError

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute.exceptions import explain

CPU = torch.device("cpu")


def explained(function, *args):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*args)
    return explain(caught.value, CPU)


def interpreted(function, *args):
    try:
        function(*args)
    except Exception as error:
        raise InterpreterError(repr(error)) from error


def test_an_error_in_a_helper_of_tritons_is_put_at_the_kernels_line():
    # As in the interpreter, the innermost error's own stack holds none of the target's lines.
    helper = {"InterpreterError": InterpreterError}
    source = inspect.getsource(interpreted) + "def zeros():\n    raise ValueError('shape')"
    exec(compile(source, "/triton/language/core.py", "exec"), helper)

    def kernel():
        helper["interpreted"](helper["zeros"])

    line = kernel.__code__.co_firstlineno + 1
    cause = explained(interpreted, kernel).fault.cause
    assert cause == f"raises ValueError at test_exceptions.py:{line}"


def test_the_standard_library_is_not_the_target_and_a_cpu_is_not_the_gpu():
    cause = explained(inspect.getcallargs, lambda x: x).fault.cause
    assert cause.startswith("raises TypeError at test_exceptions.py:")
    assert explain(TypeError(), CPU).fault.cause == "raises TypeError"


def test_a_typo_in_a_kernel_comes_before_the_advice():
    error = explained(interpreted, lambda: torch.expp)
    assert isinstance(error, SetupError)
    assert str(error).startswith("AttributeError")


@pytest.mark.parametrize(
    "words",
    [
        "no kernel image is available for execution on the device",
        "the provided PTX was compiled with an unsupported toolchain.",
    ],
)
def test_a_library_that_was_built_for_another_gpu_is_no_finding(words):
    error = explain(RuntimeError(f"CUDA error: {words}"), torch.device("cuda"))
    assert isinstance(error, SetupError)
    assert "not built for this GPU or driver" in str(error)


def test_a_missing_driver_is_no_finding():
    error = explain(RuntimeError("Found no NVIDIA driver on your system."), CPU)
    assert "seems to need a GPU" in str(error)


# A library in vLLM's manner: without a GPU it still imports, with a placeholder for Triton.
LIBRARY = """
import types

import torch

triton = types.ModuleType("triton")
triton.jit = lambda function: function


@triton.jit
def kernel():
    pass


def launch():
    kernel[(1,)]()


def block_size():
    return triton.next_power_of_2(3)


def compiled():
    torch.ops._absent_C.scaled_mm()


def units():
    raise NotImplementedError("units is not implemented for the current platform")


def out_of_range():
    torch.zeros(2)[2]


def unfinished():
    raise NotImplementedError("k > 1024")
"""


def wrapped(source, function, path="/site-packages/library/ops.py"):
    """What becomes of a user's own wrapper of the library's function."""
    library = {"__name__": "library.ops"}
    exec(compile(source, path, "exec"), library)
    return explained(lambda: library[function]())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("launch", "library has switched Triton off"),
        ("block_size", "library has switched Triton off"),
        ("compiled", "has not loaded its compiled operators"),
        ("units", "seems to need a GPU"),
    ],
)
def test_a_library_that_found_no_gpu_is_a_set_up_error(function, reason):
    error = wrapped(LIBRARY, function)
    assert isinstance(error, SetupError)
    assert reason in str(error)


def test_any_error_in_a_query_of_the_device_is_a_set_up_error():
    error = wrapped(LIBRARY, "unfinished", "/site-packages/library/platforms/interface.py")
    assert "seems to need a GPU" in str(error)


@pytest.mark.parametrize("function", ["out_of_range", "unfinished"])
def test_that_library_is_still_accused_of_its_own_errors(function):
    assert wrapped(LIBRARY, function).fault.kind == "error"


def test_a_forgotten_jit_beside_the_real_triton_is_a_finding():
    source = "import triton\ndef launch():\n    launch[(1,)]()"
    assert wrapped(source, "launch").fault.cause == "raises TypeError at ops.py:3"
