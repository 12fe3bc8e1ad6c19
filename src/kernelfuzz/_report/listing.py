"""What `kernelfuzz list` says of an operation."""

from dataclasses import fields
from typing import Literal, get_args, get_origin, get_type_hints

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import dtype_name
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Operation
from kernelfuzz._ops._inference.wording import remarks
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._report.text import table

_COMMON_TERMS = [term.name for term in fields(Contract)]


def in_short(op: Operation, device: str) -> str:
    return f"{_heading(op)}\n{table(_targets(op, device))}".rstrip()


def in_full(op: Operation, device: str) -> str:
    sections = {
        "arguments": {one.name: _argument(one) for one in op.arguments if not one.keyword},
        "returns": {one.name: _argument(one) for one in op.outputs or ()},
        "options, for a target that lists them": {
            one.name: _argument(one) for one in op.arguments if one.keyword
        },
        "terms, with the default first": own_terms(op),
        "targets": _targets(op, device),
    }
    parts = [f"{title}\n{table(rows)}" for title, rows in sections.items() if rows]
    common = f"Every operation also has the terms {', '.join(_COMMON_TERMS)} and accepts."
    return "\n\n".join([_heading(op), *parts, common])


def own_terms(op: Operation) -> dict[str, str]:
    defaults, terms = op.contract(), {}
    for name, annotation in get_type_hints(op.contract).items():
        if name not in _COMMON_TERMS:
            choices = get_args(annotation) if get_origin(annotation) is Literal else ()
            values = [getattr(defaults, name), *choices, *[False, True] * (annotation is bool)]
            terms[name] = " or ".join(dict.fromkeys(map(repr, values)))
    return terms


def _heading(op: Operation) -> str:
    return f"{op.name}{op.signature}: {op.summary}"


def _argument(one: Argument) -> str:
    if one.is_tensor:
        dtypes = " or ".join(map(dtype_name, one.types))
        described = f"[{', '.join(one.axes)}] of {dtypes}" if dtypes else f"[{', '.join(one.axes)}]"
    elif one.is_choice:
        described = " or ".join(dict.fromkeys(map(repr, one.values)))
    else:
        described = " or ".join(kind.__name__ for kind in one.types)
    condition = "may be overwritten " * (one.access == "overwritten") + f"if {one.when}"
    return ", ".join([described, *remarks(one), *[condition] * bool(one.when)])


def _targets(op: Operation, device: str) -> dict[str, str]:
    rows = {}
    for name, adapter in adapters(op.name).items() if op.bundled else ():
        reason = adapter.why_unavailable(device)
        state = f"cannot run here: {reason}" if reason else "installed"
        rows[name] = f"{state} ({adapter.verified})"
    return rows
