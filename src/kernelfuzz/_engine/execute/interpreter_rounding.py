"""A GPU's roundings of float64 values, by the names that libdevice and PTX give them.

rn is to the nearest, with ties to even. rz is toward zero, rd is down and ru is up.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def to_float32(exact: Array, mode: str = "rn") -> Array:
    nearest = exact.astype(np.float32)
    if mode == "rn":
        return nearest
    toward, overshot = {
        "rz": (0, abs(nearest) > abs(exact)),
        "rd": (-np.inf, nearest > exact),
        "ru": (np.inf, nearest < exact),
    }[mode]
    return np.where(overshot, np.nextafter(nearest, np.float32(toward)), nearest)


def to_integer(whole: Array, dtype: np.dtype[Any]) -> Array:
    """As PTX's cvt: it saturates, and NaN gives 0, or just the top bit where 64 bits take part."""
    limits = np.iinfo(dtype)
    nan = dtype.type(0)
    if 8 in (dtype.itemsize, whole.itemsize):
        nan = np.array(1 << limits.bits - 1).astype(dtype)
    whole = whole.astype(np.float64)
    result = np.where(whole <= limits.min, limits.min, whole).astype(dtype)
    result = np.where(whole >= limits.max, dtype.type(limits.max), result)
    return np.where(np.isnan(whole), nan, result)


def flushed(values: Array) -> Array:
    """Subnormal float32 values become zeros of their sign."""
    if values.dtype != np.float32:
        return values
    return np.where(abs(values) < 2.0**-126, np.copysign(np.float32(0), values), values)


def sum_to_odd(a: Array, b: Array) -> Array:
    """a + b, made odd where it is inexact, so that rounding it again to float32 does no harm."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    move = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)
