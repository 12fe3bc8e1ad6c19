"""Runs Hypothesis strategies on random numbers of our own.

Hypothesis's default source favours simple values and mixes in constants from whatever modules are
imported, so a seed would mean other cases in another process. With ours, choices are uniform, a key
always gives the same value, and Hypothesis still shrinks it.
"""

import contextlib
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

T = TypeVar("T")
Draw = Callable[[st.SearchStrategy[Any], str], Any]  # a strategy and a key give a value

_source: ContextVar[random.Random] = ContextVar("source")


class Uniform(PrimitiveProvider):
    def draw_boolean(self, p: float = 0.5) -> bool:
        return _source.get().random() < p

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return _source.get().randint(min_value, max_value)

    def draw_float(self, *, min_value: Any = None, max_value: Any = None, **_: Any) -> float:
        return _source.get().uniform(min_value, max_value)

    def draw_string(self, *_: Any, **__: Any) -> str:
        raise TypeError("a recipe draws from bounded numbers and choices, not text")

    def draw_bytes(self, *_: Any, **__: Any) -> bytes:
        raise TypeError("a recipe draws from bounded numbers and choices, not bytes")


AVAILABLE_PROVIDERS["kernelfuzz"] = f"{__name__}.Uniform"


class _Interesting(Exception):
    pass


class Enough(BaseException):
    """Ends a Hypothesis run at once; it would take an Exception for a failure."""


def _explore(body: Callable[[Draw], None], examples: int) -> None:
    @settings(
        backend="kernelfuzz",
        max_examples=examples,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(st.data())
    def example(data: st.DataObject) -> None:
        def draw(strategy: st.SearchStrategy[Any], key: str) -> Any:
            _source.set(random.Random(key))
            return data.draw(strategy)

        body(draw)

    with contextlib.suppress(Enough, _Interesting):
        example()


def draw_each(items: Sequence[int], make: Callable[[Draw, int], T]) -> list[T]:
    made: list[T] = []

    def body(draw: Draw) -> None:
        # Hypothesis opens with its simplest example, whatever the source, and that draws 0.
        if draw(st.integers(0, 2**30), "source"):
            made.append(make(draw, items[len(made)]))
        if len(made) == len(items):
            raise Enough

    _explore(body, 2 * len(items) + 10)
    return made


def shrink_drawn(strategy: st.SearchStrategy[T], key: str, fails: Callable[[T], bool]) -> None:
    """Offer `fails` the value of `key` and then ever simpler ones, until it raises Enough."""
    verdicts: dict[str, bool] = {}  # Hypothesis repeats itself, and must get the same answer

    def body(draw: Draw) -> None:
        value = draw(strategy, key)
        if repr(value) not in verdicts:
            verdicts[repr(value)] = fails(value)
        if verdicts[repr(value)]:
            raise _Interesting

    _explore(body, 3)
