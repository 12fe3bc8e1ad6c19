"""Reads NumPy's files, with the strings and the None that they may hold."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that is not loaded, so that the rest of its file can be."""

    reason: str


def read_npy(path: Path) -> Any:
    return _from_numpy(np.lib.format.open_memmap(path, mode="r"))


def read_npz(path: Path) -> dict[str, Any]:
    values = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                values[name.removesuffix(".npy")] = _read_member(file)
    return values


def _read_member(file: IO[bytes]) -> Any:
    read_header = _HEADERS.get(np.lib.format.read_magic(file))
    if read_header and read_header(file)[2].hasobject:
        try:
            return _plain(_DataOnly(file).load())
        except pickle.UnpicklingError as error:
            return Unreadable(str(error))
    file.seek(0)
    return _from_numpy(np.lib.format.read_array(file, allow_pickle=False))


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind in "SU":
        return array.astype(str).tolist()
    if array.dtype.kind not in "biufc":  # NumPy saves bfloat16 and FP8 as bytes of no type
        return Unreadable(f"its NumPy dtype {array.dtype} is no number's; use torch.save")
    native = np.array(array, array.dtype.newbyteorder("="))  # it keeps Fortran order
    return torch.from_numpy(native)


class _Record:
    """What a pickle gets in place of a NumPy array or dtype. It only keeps what it is given."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    """np.savez pickles None and dicts. This reads such data, and imports and calls nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return type(name, (_Record,), {})  # a new class, since a pickle can set its attributes
        raise pickle.UnpicklingError(f"it is a pickled {module}.{name}, which is never loaded")


def _plain(value: Any) -> Any:
    match value:
        case _Record(state=(_, shape, _, _, list() as items)) if len(shape) < 2:
            return _plain(items if shape else items[0])
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case None | str() | int() | float():
            return value
    return Unreadable("it is inside a pickled object; give it to np.savez under its own name")
