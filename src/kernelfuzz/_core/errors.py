"""The two ways to fail: the target is at fault, or the request is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, get_args

Kind = Literal["crash", "hang", "memory", "error", "invalid", "wrong", "distribution", "unstable"]
KINDS: tuple[Kind, ...] = get_args(Kind)  # worst first


class SetupError(Exception):
    """A usage or set-up problem, told in one line. It says nothing about the kernel."""


class FullDevice(SetupError):
    """A worker found no memory to start in. Another one's largest case may soon be over."""


class Skip(Exception):
    """A case cannot be made or laid out here. That says nothing about the target."""


@dataclass(frozen=True)
class Fault:
    """What a target got wrong on one input."""

    kind: Kind
    cause: str  # the symptom, free of numbers, so that it stays the same while a case shrinks
    message: str  # what came out, what should have, and how bad that is
    row: int | None = None
    traits: frozenset[str] = frozenset()  # what is special about the input there
    # If it was a later call that failed: `copies` of the case were its batch, with `seed`.
    call: Mapping[str, int] = field(default_factory=dict)
    stray: tuple[str, int] | None = None  # an argument, and an offset outside it that was touched
    thorough: bool = False  # it showed in a check that a case of brief effort does not get
    deliberate: bool = False  # an `assert` or `raise` of the target's own
    at: Mapping[str, Sequence[int]] = field(default_factory=dict)  # what to show of each axis
    evidence: Mapping[str, str] = field(default_factory=dict)  # a wrong output, and the right one
    detail: str = ""  # how a value is wrong. Unlike the cause, it may change while a case shrinks
    error: float | None = None  # relative to its row, if shrinking is to keep that


class Failure(Exception):
    """What a verdict raises for a wrong answer.

    `kind` is "wrong", or "invalid" for an answer that is none at all. Failures are grouped by their
    `cause`, so leave numbers to the `message`. Shrinking starts from the failing `row`, a finding
    shows the positions that `at` lists by axis, and `traits` name what is special about the input.
    """

    def __init__(
        self,
        kind: Kind,
        cause: str,
        message: str,
        *,
        row: int | None = None,
        traits: Iterable[str] = (),
        at: Mapping[str, Sequence[int]] | None = None,
        **more: Any,
    ) -> None:
        super().__init__(message)
        self.fault = Fault(kind, cause, message, row, frozenset(traits), at=at or {}, **more)


def unknown(what: str, name: object, known: Iterable[str]) -> SetupError:
    known = list(known)
    close = get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(known)}"
    return SetupError(f"unknown {what} {name!r}; {hint}")


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
