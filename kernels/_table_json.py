"""aiter's Triton tables: a JSON file of M buckets, whose path holds the rest of the key.

flat     gemm/[gluon/]<arch>-<FAMILY>[-N=<n>-K=<k>].json
nested   <arch>/<triton|gluon>/gemm/<family>/{DEFAULT, <FAMILY>-N=<n>-K=<k>}.json
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelfuzz.kernels._table_entry import (
    LARGEST_SIZE,
    Entry,
    NotATableError,
    TableError,
    family_name,
    named_bits,
)

_SIZE = re.compile(r"-([A-Za-z][A-Za-z0-9]?[0-9]?)=([0-9]+)")
_FAMILY_STARTS = ("gemm", "batched_gemm", "fused", "ff")


def is_nested(path: Path) -> bool:
    parts = path.absolute().parts
    return len(parts) > 5 and parts[-3] == "gemm" and parts[-4] in ("triton", "gluon")


def unshadowed(entries: Sequence[Entry]) -> list[Entry]:
    """Once a family has a default file in the nested layout, its flat files are not read."""
    nested = {path for path in {entry.path for entry in entries} if is_nested(path)}
    moved = {(e.family, e.arch) for e in entries if e.k_elements is None and e.path in nested}
    return [e for e in entries if (e.family, e.arch) not in moved or e.path in nested]


def parse_json(text: str, path: Path) -> Iterator[Entry]:
    """Every bucket, in the file's order, including any that is repeated."""
    buckets = _buckets(text, path)
    arch, family = _owner(path)
    sizes = {name.upper(): int(size) for name, size in _SIZE.findall(path.stem)}
    if "=" in _SIZE.sub("", path.stem) or (sizes and ("K" not in sizes or len(sizes) < 2)):
        raise NotATableError(f"{path}: the name of a shape's file should end in -N=<n>-K=<k>.json")
    if not all(1 <= size <= LARGEST_SIZE for size in sizes.values()):
        raise TableError(f"{path}: the sizes in the name should be from 1 to {LARGEST_SIZE}")
    n, k = sizes.pop("N", None), sizes.pop("K", None)
    for bucket, config in buckets:
        yield Entry(
            family=family,
            arch=arch,
            bits=named_bits(family),
            bucket=bucket,
            n=n,
            k_elements=k,
            others=tuple(sorted((name, str(size)) for name, size in sizes.items())),
            path=path,
            _config=config,
        )


def _buckets(text: str, path: Path) -> list[tuple[str, str]]:
    outermost: list[tuple[str, Any]] = []

    def keep_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # The outermost object is the last to be closed. Keys such as _note are comments.
        outermost[:] = [pair for pair in pairs if not pair[0].startswith("_")]
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=keep_pairs)
        buckets = [(key, json.dumps(config, sort_keys=True)) for key, config in outermost]
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}: not JSON: {error}") from None
    if not isinstance(document, dict) or not any(
        re.match(r"m_[lg]eq_|any$", key.lower()) for key in document
    ):
        raise NotATableError(f"{path}: no bucket such as M_LEQ_16, M_GEQ_4096 or any")
    for key, config in outermost:
        if not isinstance(config, dict) or not key.isprintable():
            raise TableError(f"{path}: {key[:40]!r} should be a bucket, with an object of settings")
        spelt = "any" if key.lower() == "any" else key.upper()
        if key != spelt and re.fullmatch(r"M_[LG]EQ_[0-9]+|any", spelt):
            raise TableError(f"{path}: the bucket {key} should be spelt {spelt}")
    return buckets


def _owner(path: Path) -> tuple[str | None, str]:
    """The architecture, if the path names one, and the family."""
    arch: str | None
    parts, name = path.absolute().parts, _SIZE.sub("", path.stem)
    if is_nested(path):
        arch, backend = parts[-5].lower(), parts[-4]
        name = parts[-2] if name == "DEFAULT" else name
    else:
        arch, backend = None, parts[-2]
        prefix, _, rest = name.lower().partition("-")
        if rest and prefix not in _FAMILY_STARTS:
            arch, name = prefix, rest
        elif name == "DEFAULT":
            name = parts[-2]
    return arch, "gluon/" * (backend == "gluon") + family_name(name)
