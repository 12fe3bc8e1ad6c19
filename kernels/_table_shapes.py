"""The shapes that reach a table's entries."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from kernelfuzz.kernels._table_buckets import bounds, json_buckets
from kernelfuzz.kernels._table_entry import Entry, weight_format


def served(family: str, buckets: Collection[int | str]) -> dict[str | None, list[int]]:
    """For each of one file's buckets that is ever chosen, the M at the bounds that choose it.

    Those that choose nothing stand under None.
    """
    found = defaultdict(list)
    for m in sorted({1} | {max(b + step, 1) for b in bounds(family) for step in (-1, 0, 1)}):
        found[next((b for b in json_buckets(family, m) if b in buckets), None)].append(m)
    return dict(found)


def shapes(entries: Iterable[Entry], dtype: object) -> list[tuple[int, int, int]]:
    if dtype is not None:
        name, bits = weight_format(dtype)
        entries = [e for e in entries if e.dtype in (None, name) and e.bits in (None, bits)]
    found = set()
    files: dict[tuple[Path, str, int, int], set[str]] = defaultdict(set)
    for entry in entries:
        if entry.n and entry.k_elements:
            if isinstance(entry.bucket, int):
                found.add((entry.bucket, entry.n, entry.k_elements))
            else:
                files[entry.path, entry.family, entry.n, entry.k_elements].add(entry.bucket)
    for (_, family, n, k), buckets in files.items():
        for bucket, ms in served(family, buckets).items():
            if bucket is not None:
                # An open-ended bucket has no last M.
                last = ms[-1] if bucket.startswith("M_LEQ") else ms[0]
                found |= {(ms[0], n, k), (last, n, k)}
    return sorted(found, key=lambda shape: (math.prod(shape), shape))
