"""Validates parsed JSON or TOML with pydantic, and says in one line what does not fit.

pydantic is imported on first use, because the pytest plugin is part of every run of pytest.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from kernelfuzz._core.errors import SetupError, unknown

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

T = TypeVar("T")
Steps = tuple[str | int, ...]  # the keys and indices that lead to a value

# What a value should be, by the type of pydantic's error.
_WANTED = {
    "string_type": "a string",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "none_required": "null",
    "list_type": "a list",
    "tuple_type": "a list",
    "set_type": "a list",
    "frozen_set_type": "a list",
    "dict_type": "a table of names",
    "dataclass_type": "a table of keys",
    "literal_error": "{expected}",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "of length {min_length} or more",
    "too_long": "of length {max_length} or less",
}


@overload
def build(kind: type[T], value: Any, where: str, *, ignore_unknown: bool = False) -> T: ...
@overload
def build(kind: object, value: Any, where: str, *, ignore_unknown: bool = False) -> Any: ...
def build(kind: Any, value: Any, where: str, *, ignore_unknown: bool = False) -> Any:
    """The value as a `kind`, which is any type or dataclass. `where` names it in a SetupError.

    Types are strict: "3" is no number, and true no integer. A list passes for a tuple, and a
    whole number for a float. A float must be finite, unless it is annotated with `AllowInfNan()`.
    """
    from pydantic import ValidationError

    # Only from JSON text does strict pydantic take a table for a dataclass or a list for a tuple.
    # What JSON cannot hold, such as a TOML date, goes as a value that no plain type accepts.
    text = json.dumps([value], ensure_ascii=False, default=lambda foreign: [[{"": repr(foreign)}]])
    # pydantic refuses a lone surrogate, which a target's message may hold, so "?" stands for it.
    data = text.encode(errors="replace")
    try:
        return _adapter(kind, ignore_unknown).validate_json(data)[0]
    except ValidationError as error:
        raise _explain(error.errors(), kind, value, where) from None


@cache
def _adapter(kind: Any, ignore_unknown: bool) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(
        strict=True, allow_inf_nan=False, extra="ignore" if ignore_unknown else "forbid"
    )
    # A dataclass takes no config of its own, but inherits that of a tuple around it.
    return TypeAdapter(tuple[kind], config=config)


def _explain(errors: Sequence["ErrorDetails"], kind: Any, value: Any, where: str) -> SetupError:
    located = [(*_follow(value, error["loc"][1:]), error) for error in errors]
    first = located[0][0]
    # Each member of a union reports an error. The one that got furthest is the one that was meant.
    # A misspelt key lies further than the table that therefore lacks a key, so it wins too.
    inside = [entry for entry in located if entry[0][: len(first)] == first]
    steps, found, error = max(inside, key=lambda e: (len(e[0]), e[2]["type"] == "missing"))
    path = _path(where, steps)
    if error["type"] == "unexpected_keyword_argument":
        known = dict.fromkeys(_keys(kind, steps[:-1]))
        return unknown(f"key in {_path(where, steps[:-1])}:", steps[-1], known)
    if error["type"] == "missing" and isinstance(found, dict):
        return SetupError(f"{path} lacks the key {error['loc'][-1]!r}")
    if error["type"] == "missing":
        return SetupError(f"{path} is {found!r:.60}, but should be longer")
    wanted = dict.fromkeys(
        _WANTED[other["type"]].format_map(other.get("ctx", {}))
        for at, _, other in inside
        if at == steps and other["type"] in _WANTED
    )
    if wanted:
        return SetupError(f"{path} is {found!r:.60}, but should be {' or '.join(wanted)}")
    return SetupError(f"{path} is {found!r:.60}: {error['msg'].removeprefix('Value error, ')}")


def _follow(value: Any, location: Steps) -> tuple[Steps, Any]:
    """Where an error lies, and what is there. pydantic's location also names members of unions."""
    steps = []
    for step in location:
        in_list = isinstance(value, list | tuple) and isinstance(step, int) and step < len(value)
        if in_list or (isinstance(value, dict) and step in value):
            steps.append(step)
            value = value[step]
    return tuple(steps), value


def _path(where: str, steps: Steps) -> str:
    def show(step: str | int) -> str:
        return f".{step}" if isinstance(step, str) and step.isprintable() else f"[{step!r}]"

    return where + "".join(map(show, steps))


def _keys(kind: Any, steps: Steps) -> Iterator[str]:
    """The keys of the dataclasses that may stand at this place in a `kind`."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Annotated, Union, UnionType):
        for member in inner[:1] if origin is Annotated else inner:
            yield from _keys(member, steps)
    elif is_dataclass(kind):
        for key, annotation in _fields(kind).items():
            if not steps:
                yield key
            elif key == steps[0]:
                yield from _keys(annotation, steps[1:])
    elif steps:
        for item in inner:
            yield from _keys(item, steps[1:])


def _fields(kind: Any) -> dict[str, Any]:
    """The type of each key of a dataclass, under the names that a file may use."""
    from pydantic import AliasChoices
    from pydantic.fields import FieldInfo

    keys: dict[str, Any] = {}
    for field in fields(kind):
        annotation = get_type_hints(kind, include_extras=True)[field.name]
        alias = FieldInfo.from_annotation(annotation).validation_alias or field.name
        names = alias.choices if isinstance(alias, AliasChoices) else [alias]
        keys |= {str(name): annotation for name in names if field.init}
    return keys
