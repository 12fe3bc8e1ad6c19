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


def test_a_missing_driver_is_no_finding():
    error = explain(RuntimeError("Found no NVIDIA driver on your system."), CPU)
    assert "seems to need a GPU" in str(error)
