"""Decides which of a dump's values is which argument."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._tools.real.arrays import Unreadable


@dataclass(frozen=True)
class Fixes:
    """What the command line says about a dump that is not quite the operation's arguments."""

    settings: Mapping[str, str]  # an argument's value in JSON, or its name in the file
    ignored: tuple[str, ...]
    cast: bool


def pick_arguments(
    op: str, is_tensor: Mapping[str, bool], dump: Mapping[str, Any], fixes: Fixes
) -> tuple[dict[str, Any], list[str]]:
    """The values by argument, and notes on what was passed over. `is_tensor` has every argument."""
    args, sources, notes = {}, {}, []
    for argument, setting in fixes.settings.items():
        if argument not in is_tensor:
            raise unknown(f"argument of {op}:", argument, is_tensor)
        names = [setting] if setting in dump else [n for n in dump if n.endswith(f".{setting}")]
        if names and not setting.isdigit():
            sources[argument] = _only(argument, names)
        else:
            args[argument] = _parsed(argument, setting, is_tensor[argument], dump)
    candidates: dict[str, list[str]] = {}
    for name, value in dump.items():
        if any(f".{ignored}." in f".{name}." for ignored in fixes.ignored):
            continue
        if (argument := name.rpartition(".")[2]) in is_tensor:
            candidates.setdefault(argument, []).append(name)
        elif name in sources.values():
            continue
        elif _is_a_label(value):
            notes.append(f"{name} is no argument of {op}, so it is ignored")
        else:
            raise SetupError(
                f"it holds {name!r}, but {op} takes {', '.join(is_tensor)}: "
                f"give --set ARGUMENT={name} or --ignore {name}"
            )
    for argument, names in candidates.items():
        if argument not in fixes.settings:
            sources[argument] = _only(argument, names)
    for argument, name in sources.items():
        if isinstance(value := dump[name], Unreadable):
            raise SetupError(f"cannot read {name}: {value.reason}")
        args[argument] = value
    return args, notes


def _only(argument: str, names: list[str]) -> str:
    if len(names) > 1:
        raise SetupError(
            f"{argument} could be {names[0]!r} or {names[1]!r}: give --set {argument}=NAME"
        )
    return names[0]


def _is_a_label(value: Any) -> bool:
    """Text and None are passed over. A number is not, as it may be a misnamed argument."""
    items = value if isinstance(value, list) else [value]
    return all(item is None or isinstance(item, str) for item in items)


def _parsed(argument: str, text: str, is_tensor: bool, names: Collection[str]) -> Any:
    try:
        return json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
    except ValueError:
        if is_tensor:
            raise unknown(f"tensor for {argument}:", text, names) from None
        return text  # such as a dtype
