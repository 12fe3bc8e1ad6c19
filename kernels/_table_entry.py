"""One row of a tuned CSV table, or one bucket of a JSON one."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FP4 = "float4_e2m1fn_x2"
LARGEST_SIZE = 2**31 - 1  # aiter pads M in a C int


class TableError(ValueError):
    """The tables cannot be read, or cannot answer. One line, which names the cause."""


class NotATableError(TableError):
    """The file may be sound, but it is something else than a table of GEMMs."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A part of the key is None where the table does not tell its values apart."""

    family: str  # the GEMM that it is for, such as gemm_a8w8 or a8w8_bpreshuffle_tuned_gemm
    arch: str | None
    cu_num: int | None = None
    dtype: str | None = None  # of the weights
    bits: int | None  # of one weight, if the dtype or a name tells
    bucket: int | str  # a row's M, or a key such as M_LEQ_16
    n: int | None
    k_elements: int | None
    others: tuple[tuple[str, str], ...] = ()  # the rest of its key, such as a batch size
    path: Path
    line: int | None = None  # of a row
    _config: str = field(repr=False)  # as JSON: text cannot be changed, at any depth

    @property
    def config(self) -> dict[str, Any]:
        """The launch configuration, as a new dictionary that the caller may change."""
        config: dict[str, Any] = json.loads(self._config)
        return config

    @property
    def tuned(self) -> bool:
        """False for a fallback: a bucket of a default file, or `any`."""
        return self.k_elements is not None and self.bucket != "any"

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line or self.bucket}"


def plain_dtype(dtype: object) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return FP4 if name in ("mxfp4", "fp4") else name


def dtype_bits(dtype: str) -> int | None:
    found = re.match(r"(?:int|b?float|fp|bf)(4|8|16|32)(?!\d)", dtype)
    return int(found[1]) if found else None


def weight_format(dtype: object) -> tuple[str, int]:
    """The name and width of a dtype that a caller gave. uint8 could hold one element or two."""
    name = plain_dtype(dtype)
    if (bits := dtype_bits(name)) is None:
        raise ValueError(f"dtype {name} is no format of weights; packed FP4 is 'mxfp4'")
    return name, bits


def named_bits(name: str) -> int | None:
    """The width of the weights that a name such as a8w8, AFP4WFP4 or f4gemm stands for."""
    found = re.search(r"a(?:fp)?\d+w(?:fp)?(4|8|16)|[if](4|8)gemm|^bf(16)_", name.lower())
    return int(found[1] or found[2] or found[3]) if found else None


def family_name(name: str) -> str:
    """aiter spells one family GEMM-A8W8 in its files' names and gemm_a8w8 in its folders'."""
    return name.lower().replace("-", "_")
