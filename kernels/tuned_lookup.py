"""Tuned GEMM configurations, from tables in aiter's CSV and JSON layouts. Needs no torch.

To launch a GEMM, ask for the entry, which falls back to the default file's bucket:

    entry = bundled_tables().find(arch="sm90", dtype=b.dtype, m=m, n=n, k_elements=k)
    config = entry.config  # a new dictionary; entry is None if sm90 has no table

Packed FP4 is `dtype="mxfp4"`, with either `k_elements` or `k_bytes`.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kernelfuzz.kernels._table_buckets import csv_buckets, json_buckets
from kernelfuzz.kernels._table_entry import Entry, TableError, family_name, weight_format
from kernelfuzz.kernels._table_files import BUNDLED, read_entries
from kernelfuzz.kernels._table_json import unshadowed
from kernelfuzz.kernels._table_shapes import shapes

__all__ = ["Entry", "TableError", "Tables", "bundled_tables", "read_tables", "tuned_lookup"]


class Tables:
    """Entries, indexed for `find`."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = tuple(entries)
        self._by_shape: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
        for entry in unshadowed(self._entries):
            self._by_shape[entry.family, entry.n, entry.k_elements].append(entry)
        self._families = {(entry.family, entry.arch, entry.bits) for entry in self._entries}

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self._entries

    def find(
        self,
        *,
        arch: str,
        dtype: object,
        m: int,
        n: int,
        k_elements: int | None = None,
        k_bytes: int | None = None,
        cu_num: int | None = None,
        family: str | None = None,
        others: Mapping[str, object] | None = None,
    ) -> Entry | None:
        """The entry that aiter's rules choose, tuned or a fallback, or None if there is none.

        `dtype` is the weights', as a torch dtype or its name. K has no unit of its own: give
        `k_elements` or `k_bytes`. CSV tables need `cu_num`, and some need `others`, such as
        {"B": 16}. `family` chooses between tables of several GEMMs for one dtype.
        """
        arch, (name, bits) = arch.lower(), weight_format(dtype)
        k = _elements(k_elements, k_bytes, bits)
        if m < 0 or n < 1 or k < 1:
            raise ValueError(f"M={m}, N={n}, K={k} is no shape of a GEMM")
        if (family := self._family(family, arch, bits)) is None:
            return None
        rest = tuple(sorted((key, str(value).lower()) for key, value in (others or {}).items()))
        for shape in ((n, k), (None, None)):
            entries = [
                entry
                for entry in self._by_shape.get((family, *shape), ())
                if entry.arch in (None, arch) and entry.dtype in (None, name)
            ]
            if entries and entries[0].line:
                return _row(entries, m, n, cu_num, rest)
            for wanted in (rest, ()):
                # The most specific file replaces the others whole, even if it lacks the bucket.
                if buckets := {e.bucket: e for e in entries if e.others == wanted}:
                    return next((buckets[b] for b in json_buckets(family, m) if b in buckets), None)
        return None

    def shapes(self, dtype: object = None) -> list[tuple[int, int, int]]:
        """The (M, N, K in elements) that have entries, least work first; all, or for `dtype`.

        A bucket gives the first and last M that it serves. A default file names no shape.
        """
        return shapes(self._entries, dtype)

    def _family(self, asked: str | None, arch: str, bits: int) -> str | None:
        fitting = {f for f, a, b in self._families if a in (None, arch) and b in (None, bits)}
        if asked is not None:
            asked = _known_family(asked, {family for family, _, _ in self._families})
            return asked if asked in fitting else None
        if len(fitting) > 1:
            raise TableError(f"several families fit; name one of {', '.join(sorted(fitting))}")
        return next(iter(fitting), None)


def read_tables(path: str | os.PathLike[str], *, family: str | None = None) -> Tables:
    """Read a table, or all those under a folder, or those of one family. Raises TableError."""
    entries, _ = read_entries(Path(path))
    if family is not None:
        family = _known_family(family, {entry.family for entry in entries})
    return Tables(entry for entry in entries if family in (None, entry.family))


@functools.cache
def bundled_tables() -> Tables:
    """The tables of the bundled GEMMs, read once."""
    return read_tables(BUNDLED)


def tuned_lookup(
    arch: str, cu_num: int, dtype: object, m: int, n: int, k: int, *, tables: Tables | None = None
) -> dict[str, Any] | None:
    """The configuration that was tuned for this GPU and shape, or None. `k` counts elements."""
    tables = tables or bundled_tables()
    entry = tables.find(arch=arch, cu_num=cu_num, dtype=dtype, m=m, n=n, k_elements=k)
    return entry.config if entry and entry.tuned else None


def _elements(k_elements: int | None, k_bytes: int | None, bits: int) -> int:
    if k_elements is not None and k_bytes is None:
        return k_elements
    if k_elements is not None or k_bytes is None:
        raise TypeError("give K once, as k_elements or as k_bytes")
    if k_bytes * 8 % bits:
        raise ValueError(f"{k_bytes} bytes hold no whole number of {bits}-bit elements")
    return k_bytes * 8 // bits


def _known_family(name: str, known: set[str]) -> str:
    if family_name(name) not in known:
        raise TableError(f"no table of the family {name!r}; there are: {', '.join(sorted(known))}")
    return family_name(name)


def _row(
    rows: list[Entry], m: int, n: int, cu_num: int | None, others: tuple[tuple[str, str], ...]
) -> Entry | None:
    if cu_num is None and any(row.cu_num for row in rows):
        raise TableError(f"{rows[0].path} is keyed on compute units: give cu_num")
    if not others and all(row.others for row in rows):
        raise TableError(f"{rows[0].path} has more in its key: give others={dict(rows[0].others)}")
    rows = [row for row in rows if row.cu_num in (None, cu_num) and row.others == others]
    for bucket in csv_buckets(m, n):
        if found := [row for row in rows if row.bucket == bucket]:
            for rival in found[1:]:
                if rival.config != found[0].config:
                    raise TableError(f"{rival.place} conflicts with {found[0].place}")
            return found[0]
    return None
