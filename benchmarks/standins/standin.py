"""Makes up a module of a peer's package, so that one of its files imports without the rest."""

import sys
from pathlib import Path
from types import ModuleType


def module(name: str, **contents: object) -> None:
    """Modules stay packages, so that the real files below them are still found."""
    parent, _, last = name.rpartition(".")
    if parent not in sys.modules:
        module(parent)
    made = sys.modules.setdefault(name, ModuleType(name))
    top, *below = name.split(".")
    made.__path__ = [str(Path(sys.modules[top].__path__[0]).joinpath(*below))]
    vars(made).update(contents)
    setattr(sys.modules[parent], last, made)


def _placeholder(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


def placeholders(*names: str) -> None:
    """Modules from which any name can be imported, for code that is never called."""
    for name in names:
        module(name, __getattr__=_placeholder)
