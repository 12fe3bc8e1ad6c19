"""Reads a case's two files, and says where they are damaged."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kernelfuzz._core.case import dtype_name
from kernelfuzz._core.casefile.writing import storable
from kernelfuzz._core.errors import SetupError, one_line

MAX_JSON_BYTES = 32 * 2**20


def parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise SetupError(f"it is over the limit of {MAX_JSON_BYTES // 2**20} MiB for JSON")
        return json.loads(content, object_pairs_hook=_without_duplicates, parse_float=_finite)
    except OSError as error:
        raise SetupError(f"cannot read it: {error.strerror}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        hint = (
            '; write infinities and NaN in quotes, as "-inf"'
            if re.match(r"-?(inf|nan)", rest)
            else ""
        )
        problem = f"{error.msg} at {rest[:12]!r}" if rest.strip() else "the file ends too soon"
        raise SetupError(
            f"not JSON, at line {error.lineno}, column {error.colno}: {problem}{hint}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"not JSON: {one_line(error)}") from error


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SetupError(f"the key {key!r} is given twice")
    return dict(pairs)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise SetupError(f"the number {text:.40} is too large")
    return number


def fetch(path: Path, key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    beside = path.with_suffix(".safetensors")
    try:
        with safetensors.safe_open(beside, "pt") as file:
            if (actual := file.get_slice(key).get_shape()) != shape:
                raise SetupError(f"{key} has shape {actual} in {beside.name}, not {shape}")
            tensor: torch.Tensor = file.get_tensor(key).clone()
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(f"cannot read {key} from {beside.name}: {one_line(error)}") from error
    if tensor.dtype not in (dtype, storable(torch.empty(0, dtype=dtype)).dtype):
        raise SetupError(
            f"{key} is {dtype_name(tensor.dtype)} in {beside.name}, not {dtype_name(dtype)}"
        )
    return tensor.view(dtype)
