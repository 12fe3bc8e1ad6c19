"""What a reproducer asserts of a lookup's answer."""

from typing import Any

from kernelfuzz._core.case import Args
from kernelfuzz._ops.tuned._rows import question_of, table_of
from kernelfuzz.oracles.tuned_lookup import LookupContract, right_rows

# Without --target a script is written for the default contract, whose tables may not be the ones.
_DECLARED = """\
if declared := getattr(target, "_kernelfuzz_declaration", None):  # it names its own tables
    from kernelfuzz._ops.tuned._script import expected

    tuned, entries = expected({{{names}}}, declared.contract)
"""

_CHECKS = """\


def entry_of(out):
    entry = out[0] if isinstance(out, (tuple, list)) else out
    return entry if hasattr(entry, "items") else None


def plain(value):
    try:
        value = f"{float(value):.12g}"
    except (TypeError, ValueError):
        pass
    return "" if str(value) in ("None", "nan") else str(value)


def dictionaries(value):
    if hasattr(value, "items"):
        yield from [value] * (type(value) is dict)
        for inner in list(value.values()):
            yield from dictionaries(inner)


entry, pair = entry_of(out), isinstance(out, (tuple, list))
said = out[1] if pair else entry is not None or out is not None and out
assert said in (True, False), f"{out!r} is no answer"
assert said == tuned, f"tuned is {said}, but should be {tuned}"
if entries and (pair or entry is not None):
    assert entry is not None and any(
        all(plain(entry[key]) == plain(right[key]) for key in right if key in entry)
        for right in entries
    ), f"the entry is {entry}, but should be {entries[0]}"
for dictionary in list(dictionaries(entry)):
    dictionary["ADDED_BY_A_CALLER"] = True
assert "ADDED_BY_A_CALLER" not in repr(entry_of(call())), "a caller has changed the cached entry"
"""


def expected(args: Args, contract: LookupContract) -> tuple[bool, list[Any]]:
    table, asked = table_of(args, contract), question_of(args, contract)
    rows = right_rows(table, asked, contract.ignores_m)
    return any(row.tuned for row in rows), [row.config for row in rows]


def assertions(args: Args, contract: LookupContract) -> str:
    lines = f"tuned, entries = {expected(args, contract)!r}\n"
    if contract == type(contract)():
        lines += _DECLARED.format(names=", ".join(f'"{name}": {name}' for name in args))
    return lines + _CHECKS
