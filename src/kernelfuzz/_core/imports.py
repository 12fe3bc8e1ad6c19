"""Importing a user's module by its name or its file, and naming it for another process."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelfuzz._core.errors import SetupError, one_line, unknown

_NEARBY_FILES = 100  # a library has thousands, which would take seconds to parse


def import_source(source: str) -> ModuleType:
    """`source` is a module's name or a path that ends in .py."""
    try:
        if source.endswith(".py"):
            Path(source).resolve(strict=True)
        folders, name = locate(source)
        if source.endswith(".py") and "." not in name:
            return _import_alone(Path(source).resolve(), folders)
        sys.path += [str(folder.resolve()) for folder in folders]
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot import {source}: {one_line(error)}") from error


def import_function(name: str) -> Callable[..., Any]:
    """`name` is file.py:function or module:function."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise SetupError(f"{name} should name a function, as file.py:function or module:function")
    module = import_source(source)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown(f"function in {source}:", attribute, known or ["none"])
    return function


def locate(source: str) -> tuple[list[Path], str]:
    """The folders that a source's imports start from, and its name as a module.

    A file is imported by itself, without what its package's __init__.py loads, unless it has
    relative imports.
    """
    if not source.endswith(".py"):
        return [Path(), Path("src")], source
    path = Path(source)
    full = path.absolute()
    packages = list(itertools.takewhile(lambda p: (p / "__init__.py").exists(), full.parents))
    level = max((node.level for node in imports_in(path) if hasattr(node, "level")), default=0)
    root = full.parents[min(max(len(packages), level), len(full.parents) - 1)]
    parts = [part for part in full.relative_to(root).with_suffix("").parts if part != "__init__"]
    if root.is_relative_to(Path.cwd()):
        root = root.relative_to(Path.cwd())
    if level:
        return list(dict.fromkeys([root, Path()])), ".".join(parts)
    return list(dict.fromkeys([path.parent, root, Path()])), path.stem


def imports_in(path: Path) -> list[ast.Import | ast.ImportFrom]:
    """Also those inside functions. A file that does not parse has none; importing it says why."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return []


def nearby_sources(source: str) -> Iterator[str]:
    """The texts of a module and of the nearest that it imports from its project. Runs nothing."""
    folders, name = locate(source)
    if source.endswith(".py"):
        found = [Path(source).absolute()]
    else:
        top = name.partition(".")[0]
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)  # of a top-level name, which imports nothing
            places = (spec.submodule_search_locations or [spec.origin or top]) if spec else []
            folders += [Path(place).parent for place in places]
        found = [file for folder in folders for file in _files_run_by(folder, name)]
    for file in itertools.islice(found, _NEARBY_FILES):  # the list grows on the way
        with contextlib.suppress(OSError):
            yield file.read_text(errors="replace")
        for node in imports_in(file):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for root in file.parents[level - 1 : level] if level else folders:
                names = (f"{package}.{alias.name}" for alias in node.names)
                files = {one: None for name in names for one in _files_run_by(root, name)}
                found += [one for one in files if one not in found]


def _files_run_by(root: Path, module: str) -> list[Path]:
    parts = module.strip(".").split(".")
    paths = [root.absolute().joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
    files = (file for path in paths for file in (Path(f"{path}.py"), path / "__init__.py"))
    return [file for file in files if file.is_file() and parts[0] != "kernelfuzz"]


def _import_alone(path: Path, folders: list[Path]) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as for a script, its neighbours come first
    sys.path += [str(folder.resolve()) for folder in folders[1:]]
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    # kernels/kernels.py may import its own package, and must not stand in for it.
    taken = path.stem in sys.modules or any((f / path.stem).is_dir() for f in folders)
    name = f"{path.stem}_target" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def source_of(namespace: Mapping[str, Any]) -> str:
    """The source by which another process finds the module that has these globals."""
    name: str = namespace["__name__"]
    if "__file__" not in namespace:
        raise SetupError(f"{name} has no file, so the process that runs targets cannot import it")
    if "." in name and getattr(sys.modules.get(name.partition(".")[0]), "__file__", None):
        return name  # part of a real package
    path = Path(namespace["__file__"]).resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
