"""Reads the files that people dump tensors into. None of them can run code."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from kernelfuzz._core.case import Args, tensors
from kernelfuzz._core.casefile.reading import MAX_BYTES
from kernelfuzz._core.errors import SetupError, one_line, unknown
from kernelfuzz._core.numbers import decode
from kernelfuzz._core.operation import Argument, Operation, sizes

SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")


@dataclass(frozen=True)
class Mending:
    """What the command line says about a dump that is not quite the operation's arguments."""

    settings: Mapping[str, str]  # an argument's value in JSON, or its name in the file
    ignored: tuple[str, ...]
    cast: bool


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    native = np.array(array, array.dtype.newbyteorder("="))  # it keeps Fortran order
    return torch.from_numpy(native)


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
        return _from_numpy(np.lib.format.open_memmap(path, mode="r"))
    if suffix == ".npz":
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as arrays:
            return {name: _from_numpy(arrays[name]) for name in arrays}
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(
            "it does not load as weights only: torch.save a dict of tensors and numbers"
        ) from error


def read_dump(op: Operation, path: Path) -> dict[str, Any]:
    """Its values by name. Those without a name are the operation's arguments in order."""
    if path.suffix.lower() not in SUFFIXES:
        raise SetupError(f"its name should end in {', '.join(SUFFIXES)}, or .json for a case")
    try:
        content = _load(path)
    except SetupError:
        raise
    except Exception as error:  # each of the libraries has its own many
        reason = getattr(error, "strerror", None) or one_line(error)
        raise SetupError(f"cannot read it as {path.suffix}: {reason}") from error
    if isinstance(content, Mapping):
        unnamed = {f"arr_{number}": name for number, name in enumerate(op.positional)}  # np.savez
        return {unnamed.get(name, str(name)): value for name, value in content.items()}
    values = content if isinstance(content, list | tuple) else [content]
    if len(values) > len(op.positional):
        raise SetupError(f"it holds {len(values)} values, but {op.name} takes {op.signature}")
    return dict(zip(op.positional, values, strict=False))


def arguments_of(op: Operation, dump: Mapping[str, Any], mending: Mending) -> Args:
    known = {argument.name: argument for argument in op.arguments}
    for name in mending.settings:
        if name not in known:
            raise unknown(f"argument of {op.name}:", name, known)
    renamed = {name: dump[value] for name, value in mending.settings.items() if value in dump}
    for name in dump:
        if name not in (*known, *mending.settings.values(), *mending.ignored):
            raise SetupError(
                f"it holds {name!r}, but {op.name} takes {', '.join(known)}: "
                f"give --set ARGUMENT={name} or --ignore {name}"
            )
    args = {n: v for n, v in dump.items() if n in known and n not in mending.ignored} | renamed
    for name, value in mending.settings.items():
        if name not in renamed:
            args[name] = _parsed(known[name], value, dump)
    for name, tensor in tensors(args).items():
        if known[name].axes and tensor.ndim == 0:
            args[name] = tensor.item()
        elif known[name].axes and mending.cast and tensor.dtype not in known[name].types:
            args[name] = _cast(known[name], tensor)
    axes = sizes(op, {name: t for name, t in tensors(args).items() if known[name].axes})
    for name, value in args.items():
        if known[name].axes and isinstance(value, int | float | list):
            args[name] = _spread(known[name], value, axes)
    return args


def _parsed(argument: Argument, text: str, dump: Mapping[str, Any]) -> Any:
    try:
        return json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
    except ValueError:
        if argument.axes:
            raise unknown(f"tensor for {argument.name}:", text, dump) from None
        return text  # such as a dtype


def _cast(argument: Argument, tensor: torch.Tensor) -> torch.Tensor:
    cast = tensor.to(argument.types[0])
    if not cast.is_floating_point() and not torch.equal(cast.double(), tensor.double()):
        raise SetupError(f"{argument.name} has values that do not fit {cast.dtype}")
    return cast


def _spread(argument: Argument, value: Any, axes: Mapping[str, int]) -> torch.Tensor:
    """A list is the tensor; a number stands for every element, as one top-p does for a batch."""
    if isinstance(value, list):
        return decode(argument.name, value, argument.types[0], len(argument.axes))
    if not all(axis in axes or axis == "1" for axis in argument.axes):
        shape = ", ".join(argument.axes)
        raise SetupError(f"{argument.name} is one number, but should have the shape [{shape}]")
    element = decode(argument.name, [value], argument.types[0], 1)
    return element.repeat([axes.get(axis, 1) for axis in argument.axes])
