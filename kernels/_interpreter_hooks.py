"""Replaces private parts of Triton's interpreter, for good or until a scope is restored."""

from collections.abc import Callable
from typing import Any

import triton

Setter = Callable[[Any, str, Any], None]  # setattr, or the set_attr of a scope


def around(owner: Any, name: str, wrapper: Callable[..., Any], put: Setter = setattr) -> None:
    """Replace `owner.name` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name, None)
    if original is None:
        raise RuntimeError(
            f"kernelfuzz cannot hook the interpreter of Triton {triton.__version__}: "
            f"it has no {name}"
        )
    put(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
