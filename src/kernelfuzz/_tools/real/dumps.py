"""Reads the files that people dump tensors into. None of them can run code."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kernelfuzz._core.casefile.reading import MAX_BYTES
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._tools.real.arrays import read_npy, read_npz

SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")
# The name of a positional argument, such as "0", "args.0" or np.savez's "arr_0".
_POSITION = re.compile(r"(|arr_|(?:.*\.)?(?:args|inputs)\.)([0-9]{1,4})")
_MOST_VALUES = 10_000  # a small pickle can refer to one list again and again


def read_dump(path: Path, positional: Sequence[str]) -> dict[str, Any]:
    """Its values by name, such as "kwargs.k". Those given in order get the `positional` names."""
    if path.suffix.lower() not in SUFFIXES:
        endings = ", ".join(SUFFIXES)
        raise SetupError(f"its name should end in {endings}, or in .json or .case for a case")
    values: dict[str, Any] = {}
    try:
        for name, value in _leaves("", _as_a_call(_load(path))):
            name = _named(name, positional)
            if name in values:
                raise SetupError(f"it holds {name!r} twice")
            values[name] = value
            if len(values) > _MOST_VALUES:
                raise SetupError(f"it holds more than {_MOST_VALUES:,} values")
    except SetupError:
        raise
    except Exception as error:  # each of the libraries has its own many
        reason = getattr(error, "strerror", None) or one_line(error)
        raise SetupError(f"cannot read it as {path.suffix}: {reason}") from error
    return values


def _load(path: Path) -> Any:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix != ".npy" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise SetupError(f"it holds {size / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")
    if suffix == ".safetensors":
        # Their offsets in the file say nothing about where they lay.
        return {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    if suffix == ".npy":
        return read_npy(path)
    if suffix == ".npz":
        return read_npz(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(
            "it does not load as weights only: torch.save a dict of tensors and numbers"
        ) from error


def _as_a_call(content: Any) -> Any:
    match content:
        case [list() | tuple() as args, Mapping() as kwargs]:
            return {"args": args, "kwargs": kwargs}
        case Mapping() | list() | tuple():
            return content
    return [content]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of numbers is one value, unless it stands where a call's arguments do."""
    prefix = f"{name}." if name else ""
    if isinstance(value, list | tuple) and (_POSITION.fullmatch(f"{prefix}0") or _nests(value)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{prefix}{key}", item)
    else:
        yield name, list(value) if isinstance(value, tuple) else value


def _nests(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Mapping | torch.Tensor | tuple) for item in items)


def _named(name: str, positional: Sequence[str]) -> str:
    match = _POSITION.fullmatch(name)
    if match and int(match[2]) < len(positional):
        return match[1].removesuffix("arr_") + positional[int(match[2])]
    return name
