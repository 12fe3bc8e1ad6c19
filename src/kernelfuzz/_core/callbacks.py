"""Calls the functions that describe an operation, each with the parameters that it names."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kernelfuzz._core.errors import Failure, SetupError, Skip, one_line
from kernelfuzz._core.shortage import is_out_of_memory

Callback = Callable[..., Any]


@functools.lru_cache(maxsize=1024)
def parameters(function: Callback) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in one shows none
        return {}


def name_of(function: Callback) -> str:
    return getattr(getattr(function, "func", function), "__name__", "function")


@contextmanager
def blaming(function: Callback) -> Iterator[None]:
    """What goes wrong in a description says nothing about the kernel."""
    try:
        yield
    except (Failure, SetupError, Skip):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        message = f"the operation's {name_of(function)}() raises {one_line(error)}"
        raise SetupError(message) from error


def by_name(function: Callback, args: Mapping[str, Any], /, **others: Any) -> Any:
    """It may name any argument, any of the `others`, or `args` for all arguments at once.

    Those names keep their meaning if an argument has one too, which is then to be had from `args`.
    But the name of an updated argument stands for the input, and not for the output.
    """
    outputs = others.get("outputs", {})
    own = {n: value for n, value in others.items() if n not in outputs or value is not outputs[n]}
    available = {**outputs, **args, "args": args, **own}
    with blaming(function):
        return function(**{n: available[n] for n in parameters(function) if n in available})
