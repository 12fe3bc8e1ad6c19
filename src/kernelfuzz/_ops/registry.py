"""The operations that have been defined, and the modules that may define one.

Those modules are named on the command line or in pyproject.toml, or are the target's. A case file
never names one, so opening it runs no code of its choosing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import import_source, source_of
from kernelfuzz._core.project import find_project

if TYPE_CHECKING:
    from kernelfuzz._core.operation import Operation


@dataclass(frozen=True)
class Definition:
    operation: "Operation"
    source: str = ""  # the module that defines it, if one does
    file: Path | None = None
    options: Sequence[str] = ()  # or else the options with which a command infers it again


# By bundled operation, the package of its family. Each is a module that is imported when needed.
FAMILIES = {
    path.stem: f"{__package__}.{path.parent.name}"
    for path in sorted(Path(__file__).parent.glob("[a-z]*/[a-z]*.py"), key=lambda path: path.stem)
}
BUNDLED: dict[str, "Operation"] = {}
DEFINED: dict[str, Definition] = {}
_offered: list[str] = []


def register(op: "Operation", module: Mapping[str, Any]) -> None:
    """`module` holds the globals of the code that defines it."""
    if module["__name__"] == f"{FAMILIES.get(op.name)}.{op.name}":
        BUNDLED[op.name] = replace(op, bundled=True)
        return
    if op.name in FAMILIES:
        raise SetupError(f"kernelfuzz has an operation {op.name} already; give yours another name")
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
    DEFINED[op.name] = Definition(op, options=options)


def offer(*targets: str) -> None:
    """The modules of these targets are imported if an operation is otherwise unknown."""
    _offered[:] = [target.rpartition(":")[0] for target in targets if ":" in target]


def look_up(name: object) -> "Operation | None":
    if not isinstance(name, str):
        return None
    if name not in DEFINED:
        import_configured()
    while name not in DEFINED and _offered:
        import_source(_offered.pop(0))
    return DEFINED[name].operation if name in DEFINED else None


def import_configured() -> None:
    if found := find_project():
        folder, project = found
        for source in project.operations:
            import_source(str(folder / source) if source.endswith(".py") else source)
