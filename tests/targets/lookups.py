"""Lookups over the tables beside this file: three that are right, and the ways they go wrong."""

import copy
import csv
import functools
import io
import json
import math
from pathlib import Path
from types import MappingProxyType

import torch

import kernelfuzz

CSV, JSON = Path(__file__).with_name("tables") / "csv", Path(__file__).with_name("tables") / "json"
FP4_TABLE = CSV / "a4w4_blockscale_tuned_gemm.csv"


def over(tables, **terms):
    return kernelfuzz.target("tuned_lookup", tables=tables, **terms)


def _index(text):
    return {
        (
            row["gfx"],
            *(int(row[name]) for name in ("cu_num", "M", "N", "K")),
            row.get("q_dtype_w", str(torch.float4_e2m1fn_x2)),
        ): row
        for row in csv.DictReader(io.StringIO(text))
    }


ROWS = {key: row for path in sorted(CSV.iterdir()) for key, row in _index(path.read_text()).items()}
FILES = {path.stem: json.loads(path.read_text()) for path in JSON.iterdir()}


def _padded(m, n):
    step = 16 * 2 ** sum(m > limit for limit in (256, 1024, 4096))
    coarse = 8192 if m > 8192 and n > 4096 else 2 ** math.ceil(math.log2(m))
    return m, math.ceil(m / step) * step, coarse


def _row(arch, cu_num, dtype, m, n, k, rows=ROWS):
    keys = [(arch, cu_num, padded, n, k, str(dtype)) for padded in _padded(m, n)]
    return next((rows[key] for key in keys if key in rows), None)


def _bucket(arch, m, n, k):
    own = FILES.get(f"{arch}-GEMM-A8W8-N={n}-K={k}")
    buckets = own or FILES.get(f"{arch}-GEMM-A8W8", {})
    sizes = [2**power for power in range(14)]
    keys = [f"M_LEQ_{x}" for x in sizes if m <= x] + [f"M_GEQ_{x}" for x in sizes[::-1] if m >= x]
    key = next((key for key in keys if key in buckets), "any")
    return buckets.get(key), own is not None and key != "any"


@over(CSV, options=["table"])
def read_only_row(arch, cu_num, dtype, m, n, k, table=None):
    row = _row(arch, cu_num, dtype, m, n, k, ROWS if table is None else _index(table))
    return row and MappingProxyType(row)


@over(JSON)
def copied_pair(arch, cu_num, dtype, m, n, k):
    return copy.deepcopy(_bucket(arch, m, n, k))


@over(FP4_TABLE, k_unit="bytes", ignores_m=True)
def list_in_bytes(arch, cu_num, dtype, m, n, k):
    gfx950 = [(4096, 256), (8192, 2048), (8192, 4096), (1280, 4096)]
    lists = {"gfx950": gfx950, "gfx1250": [(1280, 4096), (7168, 1152)]}
    return cu_num == 256 and (n, k) in lists.get(arch, ())


CORRECT = ("read_only_row", "copied_pair", "list_in_bytes")


@over(FP4_TABLE, k_unit="bytes")
def takes_bytes_for_elements(arch, cu_num, dtype, m, n, k):
    return _row(arch, cu_num, dtype, m, n, k) is not None


@over(FP4_TABLE)
def doubles_elements(arch, cu_num, dtype, m, n, k):
    return copy.copy(_row(arch, cu_num, dtype, m, n, 2 * k))


@over(CSV)
def halves_packed_k(arch, cu_num, dtype, m, n, k):
    return bool(_row(arch, cu_num, dtype, m, n, k // 2 if dtype == torch.float4_e2m1fn_x2 else k))


@over(CSV)
def ignores_gfx(arch, cu_num, dtype, m, n, k):
    return any(_row(other, cu_num, dtype, m, n, k) for other in ("gfx942", "gfx950", "gfx1250"))


@over(CSV)
def ignores_cu_num(arch, cu_num, dtype, m, n, k):
    return any(_row(arch, other, dtype, m, n, k) for other in (80, 256, 304))


@over(CSV, archs=["gfx942"])
def assumes_80_units(arch, cu_num, dtype, m, n, k):
    return copy.copy(_row(arch, 80, dtype, m, n, k))


@over(CSV / "a8w8_tuned_gemm.csv")
def ignores_dtype(arch, cu_num, dtype, m, n, k):
    dtypes = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return any(_row(arch, cu_num, other, m, n, k) for other in dtypes)


@over(FP4_TABLE, k_unit="bytes", ignores_m=True, sizes={"cu_num": [256]})
def wrong_unit_on_any_gpu(arch, cu_num, dtype, m, n, k):
    return any(key[3:] == (n, k, str(dtype)) for key in ROWS)


_ONE_GPU = {"ignores_m": True, "archs": ["gfx950"], "sizes": {"cu_num": [256]}}


@over(FP4_TABLE, **_ONE_GPU)
def list_lacks_a_new_shape(arch, cu_num, dtype, m, n, k):
    return (n, k) in [(4096, 512), (8192, 4096), (1280, 8192)]


@over(FP4_TABLE, **_ONE_GPU)
def list_keeps_a_dropped_shape(arch, cu_num, dtype, m, n, k):
    return (n, k) in [(4096, 512), (8192, 4096), (1280, 8192), (8192, 8192), (10624, 3392)]


@over(CSV)
def exact_m_only(arch, cu_num, dtype, m, n, k):
    return (arch, cu_num, m, n, k, str(dtype)) in ROWS


@over(CSV)
def stale_kernel(arch, cu_num, dtype, m, n, k):
    row = _row(arch, cu_num, dtype, m, n, k)
    return row and {**row, "kernelId": "99"}


@over(CSV)
@functools.cache
def shares_its_cached_row(arch, cu_num, dtype, m, n, k):
    return copy.copy(_row(arch, cu_num, dtype, m, n, k))


@over(JSON)
def copies_only_the_top(arch, cu_num, dtype, m, n, k):
    config, tuned = _bucket(arch, m, n, k)
    return copy.copy(config), tuned


@over(JSON)
def takes_a_fallback_for_tuned(arch, cu_num, dtype, m, n, k):
    return copy.deepcopy(_bucket(arch, m, n, k)[0])


@over(JSON)
def fallback_rejects_narrow_n(arch, cu_num, dtype, m, n, k):
    config, tuned = _bucket(arch, m, n, k)
    if not tuned and m >= 256 and n % 64:
        raise RuntimeError("this GEMM is not supported")
    return copy.deepcopy(config), tuned


@over(JSON)
def has_no_fallback(arch, cu_num, dtype, m, n, k):
    config, tuned = _bucket(arch, m, n, k)
    return copy.deepcopy(config) if tuned else None, tuned


@over(CSV)
def raises_on_other_unit_counts(arch, cu_num, dtype, m, n, k):
    if arch == "gfx942" and cu_num not in (80, 304):
        raise KeyError(cu_num)
    return _row(arch, cu_num, dtype, m, n, k) is not None


@over(CSV)
def answers_with_a_name(arch, cu_num, dtype, m, n, k):
    row = _row(arch, cu_num, dtype, m, n, k)
    return row and row["kernelName"]


# What each finding should call the mistake.
CAUSES = {
    "takes_bytes_for_elements": "K is in the wrong unit",
    "doubles_elements": "K is in the wrong unit",
    "halves_packed_k": "K is in the wrong unit",
    "ignores_gfx": "gfx is ignored",
    "ignores_cu_num": "cu_num is ignored",
    "assumes_80_units": "cu_num is ignored",
    "ignores_dtype": "dtype is ignored",
    "wrong_unit_on_any_gpu": "K is in the wrong unit and gfx is ignored",
    "list_lacks_a_new_shape": "a stale list: it misses a shape that is tuned",
    "list_keeps_a_dropped_shape": "a stale list: it claims a shape that is not tuned",
    "exact_m_only": "M falls in the wrong bucket",
    "stale_kernel": "the entry is not the table's",
    "takes_a_fallback_for_tuned": "a fallback is taken for tuned",
    "has_no_fallback": "a miss has no fallback",
}
FAULTY = {
    **dict.fromkeys(CAUSES, "wrong"),
    "shares_its_cached_row": "unstable",
    "copies_only_the_top": "unstable",
    "fallback_rejects_narrow_n": "error",
    "raises_on_other_unit_counts": "error",
    "answers_with_a_name": "invalid",
}
