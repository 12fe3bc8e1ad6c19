"""What an integer argument means. The engine then makes it, checks it and shrinks it."""

from dataclasses import KW_ONLY, dataclass

__all__ = ["BlockTable", "Index", "Lengths", "Offsets", "Seed"]


@dataclass(frozen=True)
class Index:
    """Each element is a position on the axis `into`, or else the value `skip`."""

    into: str
    _: KW_ONLY
    distinct: bool = False
    skip: int | None = None


@dataclass(frozen=True)
class Lengths:
    """Each element is from 0 to `within`, which is an axis or an integer argument."""

    within: str


@dataclass(frozen=True)
class Offsets:
    """Boundaries on the axis `into`, from 0 to its size.

    On an axis such as "B+1" they rise from 0 to that size, and divide it into B sequences. With
    `after`, they end the windows that this argument starts, and an earlier end means an empty one.
    """

    into: str
    _: KW_ONLY
    after: str | None = None


@dataclass(frozen=True)
class BlockTable:
    """Each row lists a sequence's positions on the axis `into`, whose blocks hold `block` tokens.

    The argument `lengths` counts each sequence's tokens. Entries past those are unused.
    """

    into: str
    _: KW_ONLY
    lengths: str
    block: str | int


@dataclass(frozen=True)
class Seed:
    """The seed of a kernel's random numbers."""
