"""The operations that have been defined, and the modules that may define one.

Those modules are named on the command line or in pyproject.toml, or are the target's. A case file
never names one, so opening it runs no code of its choosing.

A user's operation takes precedence over a bundled one of the same name, since any release may come
to bundle a name that a program already uses.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import import_source, nearby_sources, source_of
from kernelfuzz._core.project import configured_operations, find_project

if TYPE_CHECKING:
    from kernelfuzz._core.operation import Operation


@dataclass(frozen=True)
class Definition:
    operation: "Operation"
    source: str = ""  # the module that defines it, if one does
    file: Path | None = None
    options: Sequence[str] = ()  # or else the options with which a command infers it again
    displaced: "Definition | None" = None  # the one of its name that a module defines


# By bundled operation, the package of its family. Each is a module that is imported when needed.
FAMILIES = {
    path.stem: f"{__package__}.{path.parent.name}"
    for path in sorted(Path(__file__).parent.glob("[a-z]*/[a-z]*.py"), key=lambda path: path.stem)
}
# Their case files do not say whether they are bundled, so that the first release opens them.
FIRST_RELEASE = frozenset(
    {"grouped_moe_gate", "indexer", "moe_gate", "mqa_logits", "mxfp4_gemm", "paged_mqa_logits"}
    | {"sample", "speculative_sample", "top_k_top_p", "tuned_lookup", "w8a8_gemm", "window_top_k"}
)
BUNDLED: dict[str, "Operation"] = {}
DEFINED: dict[str, Definition] = {}
_offered: list[str] = []


def register(op: "Operation", module: Mapping[str, Any]) -> None:
    """`module` holds the globals of the code that defines it."""
    if module["__name__"] == f"{FAMILIES.get(op.name)}.{op.name}":
        BUNDLED[op.name] = replace(op, bundled=True)
        return
    source, file = source_of(module), Path(module["__file__"]).resolve()
    if op.name in DEFINED and DEFINED[op.name].file not in (
        None,
        file,
    ):  # one file may have two module names
        raise SetupError(
            f"the operation {op.name} is defined in {DEFINED[op.name].file} and in {file}"
        )
    DEFINED[op.name] = Definition(op, str(file) if source.endswith(".py") else source, file)


def adopt(op: "Operation", options: Sequence[str] = ()) -> None:
    """For one that no module defines. It takes the place of any other of its name."""
    withdraw(op.name)
    DEFINED[op.name] = Definition(op, options=options, displaced=DEFINED.get(op.name))


def withdraw(name: str) -> None:
    """Gives a name back to the operation from which an adopted one took it, if it did."""
    if name not in DEFINED or DEFINED[name].source:
        return
    if displaced := DEFINED[name].displaced:
        DEFINED[name] = displaced
    elif name in FAMILIES:
        del DEFINED[name]


def definition_of(op: "Operation") -> Definition | None:
    return None if op.bundled else DEFINED.get(op.name)


def offer(*targets: str) -> None:
    """The modules of these targets are imported if an operation is otherwise unknown."""
    _offered[:] = [target.rpartition(":")[0] for target in targets if ":" in target]
    _definitions_near.cache_clear()


def look_up(name: object) -> "Operation | None":
    """The user's own operation of this name."""
    if not isinstance(name, str):
        return None
    if name in FAMILIES:
        return _look_up_namesake(name)
    if name not in DEFINED:
        import_configured()
    while name not in DEFINED and _offered:
        import_source(_offered.pop(0))
    return DEFINED[name].operation if name in DEFINED else None


def _look_up_namesake(name: str) -> "Operation | None":
    """Most uses of a bundled name mean the bundled operation, and those should import nothing.

    A target may take long to import, or crash. So its text has to suggest a definition first.
    """
    for source in () if name in DEFINED else (*configured_operations(Path.cwd()), *_offered):
        texts = _definitions_near(source, Path.cwd())
        if name not in DEFINED and any(re.search(f"""["']{name}["']""", text) for text in texts):
            import_source(source)
    return DEFINED[name].operation if name in DEFINED else None


@functools.cache
def _definitions_near(source: str, working_folder: Path) -> list[str]:
    """The texts of the modules that define operations, among this one and those that it imports."""
    return [text for text in nearby_sources(source) if re.search(r"\boperation\(", text)]


def import_configured() -> None:
    find_project()  # for its errors, as a mistyped key would otherwise hide a definition
    for source in configured_operations(Path.cwd()):
        import_source(source)
