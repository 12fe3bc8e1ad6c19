"""The operations that users define, and the modules that may define one.

Those modules are named on the command line or in pyproject.toml, or are the target's. A case file
never names one, so opening it runs no code of its choosing.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelfuzz._core.imports import import_source
from kernelfuzz._core.project import find_project

if TYPE_CHECKING:
    from kernelfuzz._core.operation import Operation


@dataclass(frozen=True)
class Definition:
    operation: "Operation"
    source: str  # by which a worker imports it


DEFINED: dict[str, Definition] = {}
_offered: list[str] = []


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
