"""The wrapper that saves a live function's calls as cases."""

import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from kernelfuzz._core.errors import SetupError, one_line

Function = TypeVar("Function", bound=Callable[..., Any])


def capture(
    op: str | Callable[..., Any],
    folder: str | os.PathLike[str] = "captured",
    *,
    limit: int = 100,
    every: int = 1,
) -> Callable[[Function], Function]:
    """Wrap a function with `op`'s signature, so that its calls are saved as cases in `folder`.

    One call in `every` is saved, strides included, up to `limit` of them. That happens before the
    call, which may overwrite its input or crash. A call that cannot be saved gets a warning and
    goes ahead. `op` may be a torch reference, and the first call is then its example.
    """
    import torch

    from kernelfuzz._core.writing import prepare_folder
    from kernelfuzz._engine.corpus.files import save_case
    from kernelfuzz._ops.catalogue import named_operation
    from kernelfuzz._tools.like import from_example
    from kernelfuzz._tools.real.fitting import case_of, check_values

    known, corpus = [named_operation(op)] if isinstance(op, str) else [], Path(folder).absolute()
    if not all(type(number) is int and number > 0 for number in (limit, every)):
        raise SetupError(f"limit={limit!r} and every={every!r} should be whole numbers from 1")
    prepare_folder(corpus)

    def save(function: Function, values: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not known and callable(op):
            known.append(from_example(op, (values, named)))
        operation = known[0]
        by_name = {one.name for one in operation.arguments if one.by_name}
        if named.keys() - by_name or len(values) < len(operation.positional):
            # The function's own names and defaults need not be the operation's.
            bound = inspect.signature(function).bind(*values, **named)
            bound.apply_defaults()
            values = bound.args
        given = named | dict(zip(operation.positional, values, strict=False))
        case, packed = case_of(operation, given)
        check_values(operation, case.args)
        save_case(corpus, operation, case, {"source": "captured"})
        for name in packed:
            warnings.warn(f"kernelfuzz: no layout has the strides of {name}", stacklevel=3)

    def wrap(function: Function) -> Function:
        calls = itertools.count()

        @functools.wraps(function)
        def capturing(*values: Any, **named: Any) -> Any:
            # Copying a tensor out would break a graph that is being recorded.
            recording = torch.compiler.is_compiling() or (
                torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
            )
            if not recording and (number := next(calls)) % every == 0 and number < limit * every:
                try:
                    save(function, values, named)
                except Exception as error:
                    reason = error if isinstance(error, SetupError) else one_line(error)
                    warnings.warn(f"kernelfuzz: a call was not captured: {reason}", stacklevel=2)
            return function(*values, **named)

        return cast(Function, capturing)

    return wrap
