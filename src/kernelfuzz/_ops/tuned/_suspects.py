"""The shapes that a target's own code mentions.

A shape that has left the tables but is still in a list cannot be drawn from them, and would seldom
be guessed. So the target's constants join the draws, like the dictionary of a fuzzer of parsers.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

_MOST_OBJECTS = 200_000
_SMALLEST = 32  # N or K


def mentioned_shapes(roots: Iterable[object]) -> list[tuple[int, ...]]:
    """Whatever `roots` lead to that could be (N, K) or (M, N, K)."""
    shapes: set[tuple[int, ...]] = set()
    for value in itertools.islice(_reachable(roots), _MOST_OBJECTS):
        if isinstance(value, tuple | list):
            shapes.add(_sizes(value)[-3:])
        elif isinstance(value, CodeType):  # as in `n == 4096 and k == 512`
            shapes.update(itertools.pairwise(_sizes(value.co_consts)))
    return sorted(shape for shape in shapes if len(shape) > 1 and min(shape[-2:]) >= _SMALLEST)


def _sizes(values: Iterable[object]) -> tuple[int, ...]:
    return tuple(value for value in values if type(value) is int and 0 < value < 2**24)


def _reachable(roots: Iterable[object]) -> Iterator[object]:
    waiting, seen = deque(roots), set()
    while waiting:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, tuple | list | set | frozenset):
            waiting += value
        elif isinstance(value, CodeType):
            waiting += value.co_consts
        elif isinstance(value, FunctionType) and not f"{value.__module__}".startswith(
            "kernelfuzz."
        ):
            used = value.__code__.co_names
            waiting += [value.__code__, *(value.__globals__.get(name) for name in used)]
