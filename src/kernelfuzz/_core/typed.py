"""Builds dataclasses from parsed JSON or TOML, and says in one line what does not fit."""

import math
import types
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from kernelfuzz._core.errors import SetupError, unknown

T = TypeVar("T")
_WORDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


def build(kind: type[T], value: Any, where: str, *, strict: bool = True) -> T:
    """Unless `strict`, keys that the dataclass lacks are passed over."""
    built: T = _build(kind, value, where, strict)
    return built


def _build(kind: Any, value: Any, where: str, strict: bool) -> Any:
    origin, inner = get_origin(kind), get_args(kind)

    def expect(fits: bool, wanted: str) -> None:
        if not fits:
            raise SetupError(f"{where} is {value!r:.60}, but should be {wanted}")

    if origin in (types.UnionType, Union):  # always with None
        return None if value is None else _build(inner[0], value, where, strict)
    if origin is list:
        expect(isinstance(value, list), "a list")
        return [_build(inner[0], v, f"{where}[{i}]", strict) for i, v in enumerate(value)]
    if origin in (dict, Mapping, Counter):
        expect(isinstance(value, dict), "a table of names")
        item = int if origin is Counter else inner[1]
        built = {key: _build(item, v, f"{where}.{key}", strict) for key, v in value.items()}
        return Counter(built) if origin is Counter else built
    if is_dataclass(kind):
        expect(isinstance(value, dict), "a table of keys")
        return _build_dataclass(kind, value, where, strict)
    if origin is Literal:
        expect(value in inner, " or ".join(map(repr, inner)))
    elif kind is float:
        expect(type(value) in (int, float) and math.isfinite(value), _WORDS[kind])
    else:
        expect(type(value) is kind, _WORDS[kind])
    return value


def _build_dataclass(kind: Any, given: dict[str, Any], where: str, strict: bool) -> Any:
    known = {f.name: f for f in fields(kind) if f.init}
    for key in given:
        if strict and key not in known:
            raise unknown(f"key in {where}:", key, known)
    for name, f in known.items():
        if name not in given and f.default is MISSING and f.default_factory is MISSING:
            raise SetupError(f"{where} lacks the key {name!r}")
    names = [name for name in known if name in given]
    return kind(**{n: _build(known[n].type, given[n], f"{where}.{n}", strict) for n in names})
