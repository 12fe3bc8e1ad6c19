"""Questions for a lookup: a table's own entries, and near misses in each part of the key."""

import functools
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from numpy.random import Generator

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import note, pick, some
from kernelfuzz._ops.tuned._rows import args_of, inline_table, named_table, question_of
from kernelfuzz.kernels._table_entry import LARGEST_SIZE
from kernelfuzz.oracles.tuned_lookup import (
    BITS,
    FP4,
    LookupContract,
    Question,
    Row,
    Table,
    right_rows,
)

# One architecture comes with several counts, and one count with several architectures.
GPUS = (
    *(("gfx942", 304), ("gfx942", 80), ("gfx950", 256), ("gfx1250", 256)),
    *(("sm90", 132), ("sm90", 114), ("sm100", 148)),
)
_SIZES = (4096, 8192, 2048, 1024, 512, 256, 128, 32, 1280, 1536, 5120, 7168, 14336, 16384, 28672)
# Where aiter's rules change, and either side of it.
_EDGES = sorted({m + step for m in (2, 16, 32, 256, 1024, 4096, 8192) for step in (-1, 0, 1)})
_SUSPECT = "a shape of the target's"
_TWISTS = (
    *("another architecture", "other compute units", "another GPU", "M near a bucket") * 2,
    *("another dtype", "M at an edge", "any M", "K halved", "K doubled", "K nearby", "N nearby"),
    *("N and K swapped", "another N", "another K", "another shape"),
)


@dataclass(frozen=True)
class Pools:
    """What a table offers to draw from."""

    groups: Sequence[Sequence[Row]]  # by GPU and shape, so that a shape with few rows is as likely
    gpus: Sequence[tuple[str, int]]
    ns: Sequence[int]
    ks: Sequence[int]
    shapes: Set[tuple[int | None, ...]]  # each with and without its M


@functools.lru_cache(maxsize=8)
def pools(table: Table) -> Pools:
    groups = defaultdict(list)
    for row in table.rows:
        groups[row.arch, row.cu_num, tuple(row.dtypes), row.n, row.k].append(row)
    return Pools(
        list(groups.values()),
        list(dict.fromkeys([*(gpu_of(rows[0]) for rows in groups.values()), *GPUS])),
        sorted({n for n, _ in table.by_shape if n}) or _SIZES,
        sorted({k for _, k in table.by_shape if k}) or _SIZES,
        {*table.by_shape, *((row.m, row.n, row.k) for row in table.rows)},
    )


def gpu_of(row: Row) -> tuple[str, int]:
    fitting = (g for g in GPUS if row.arch in (None, g[0]) and row.cu_num in (None, g[1]))
    return next(fitting, (row.arch or GPUS[0][0], row.cu_num or GPUS[0][1]))


def own_question(row: Row, contract: LookupContract) -> Question:
    dtype = next((d for d in contract.weights if d in row.dtypes), row.dtypes[0])
    m = 2**14 if row.rule == "any" else row.m
    return Question(*gpu_of(row), dtype, m, row.n or _SIZES[1], row.k or _SIZES[2])


def questions(rng: Generator, shape: Shape, contract: LookupContract) -> Args:
    if shape["table"]:
        text = _table(rng, contract)
        return {**_question(rng, inline_table(text), contract), "table": text}
    table = named_table(contract)
    if (
        contract.k_unit == "bytes"
        and not contract.weights
        and len(table.rows[0].dtypes) == len(BITS)
    ):
        raise SetupError(
            f"{contract.tables} does not say how wide its weights are, which K in bytes "
            "depends on: give the contract weights"
        )
    return _question(rng, table, contract)


def _table(rng: Generator, contract: LookupContract) -> str:
    """A CSV table whose rows differ in few parts of their keys, and never conflict."""

    def few(values: Sequence[Any]) -> list[Any]:
        return [pick(rng, values) for _ in some(rng, 2)]

    near = pick(rng, _EDGES)
    ms = [near, near + 1, *(near - near % s + s for s in (16, 32, 64, 128)), 8192]
    dtypes = few(contract.weights or [dtype for dtype, width in BITS.items() if width < 16])
    parts: tuple[Sequence[Any], ...] = (
        few(GPUS),
        ms + [2 << near.bit_length() - 1] * len(ms),
        few(_SIZES),
        few(_SIZES),
        dtypes,
    )
    keys = dict.fromkeys(tuple(pick(rng, part) for part in parts) for _ in some(rng, 8))
    lines = [
        f"{arch},{cu_num},{m},{n},{k},{dtype},{number},0,kernel_{number}\n"
        for number, ((arch, cu_num), m, n, k, dtype) in enumerate(keys)
    ]
    return "gfx,cu_num,M,N,K,q_dtype_w,kernelId,splitK,kernelName\n" + "".join(lines)


def _question(rng: Generator, table: Table, contract: LookupContract) -> Args:
    def one(values: Sequence[Any]) -> Any:
        return pick(rng, values)

    groups = pools(table).groups
    row = one(one([rows for rows in groups if rows[0].arch in contract.archs] or groups))
    asked = own_question(row, contract)._replace(dtype=one(row.dtypes))
    twists = [one(_TWISTS) for _ in range(one([0, 1, 1, 2]))]
    suspects = []
    if one([False] * 4 + [True]):
        suspects = [shape for shape in contract.suspects if tuple(shape) not in pools(table).shapes]
        twists = [*twists[1:], _SUSPECT] if suspects else twists
    for twist in twists:
        if twist == _SUSPECT:
            *m, n, k = one(suspects)
            k *= one([1, 1, 2])  # its list may count bytes
            asked = asked._replace(m=one([*m, asked.m]), n=n, k=k)
        else:
            asked = asked._replace(**_twisted(twist, asked, table, one))
    if contract.archs and asked.arch not in contract.archs:
        asked = asked._replace(arch=one(contract.archs))
    if contract.weights and asked.dtype not in contract.weights:
        asked = asked._replace(dtype=one(contract.weights))
    if asked.dtype == FP4:
        asked = asked._replace(k=asked.k + asked.k % 2)
    args = args_of(asked, contract)
    for name in ("cu_num", "m", "n", "k"):
        args[name] = contract.nearest(name, min(max(args[name], 1), LARGEST_SIZE - 1))
    right = right_rows(table, question_of(args, contract), contract.ignores_m)
    for twist in twists or ["an entry's own"]:
        note("question", twist)
    note("answer", "tuned" if any(row.tuned for row in right) else "not tuned")
    note("arch", args["arch"])
    note("dtype", dtype_name(args["dtype"]))
    return args


def _twisted(twist: str, asked: Question, table: Table, one: Any) -> dict[str, Any]:
    m, n, k, pool = asked.m, asked.n, asked.k, pools(table)
    match twist:
        case "another architecture":
            return {"arch": one(pool.gpus)[0]}
        case "other compute units":
            return {"cu_num": one(pool.gpus)[1]}
        case "another GPU":
            return dict(zip(("arch", "cu_num"), one(pool.gpus), strict=True))
        case "another dtype":
            return {"dtype": one(table.dtypes)}
        case "M near a bucket":
            below = [m - step - off for step in (1, 15, 31, 63, 127) for off in (0, 1)]
            return {"m": one([m + 1, m // 2, m // 2 + 1, 2 * m, *below])}
        case "M at an edge":
            return {"m": one(_EDGES)}
        case "any M":
            return {"m": one(range(1, 2 ** one(range(1, 19))))}
        case "K halved" | "K doubled":
            return {"k": k // 2 if twist == "K halved" else k * one([2, 2, 4])}
        case "K nearby":
            return {"k": k + one([32, -32])}
        case "N nearby":
            return {"n": n + one([16, -16, 1])}
        case "N and K swapped":
            return {"n": k, "k": n}
        case "another N":
            return {"n": one(one([pool.ns, _SIZES]))}
        case "another K":
            return {"k": one(one([pool.ks, _SIZES]))}
    return {"n": one(one([pool.ns, _SIZES])), "k": one(one([pool.ks, _SIZES]))}
