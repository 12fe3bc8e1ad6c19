"""Tensors as JSON values, bit for bit."""

import math
import re
from typing import Any

import numpy as np
import torch

from kernelfuzz._core.case import bits, dtype_name, first_index, integer_limits
from kernelfuzz._core.errors import SetupError

_WORDS = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_HEX = re.compile(r"0x[0-9a-f]+", re.IGNORECASE)


def encode(tensor: torch.Tensor) -> Any:
    """Nested lists. What JSON has no number for is a word, or its bits if it is an unusual NaN."""
    if not tensor.is_floating_point():
        return tensor.tolist()
    usual_nan = int(bits(torch.tensor([math.nan]).to(tensor.dtype)))
    values = (tensor if tensor.dtype == torch.float64 else tensor.float()).flatten().numpy()
    encoded = np.empty(len(values), dtype=object)
    for i, (value, raw) in enumerate(zip(values, bits(tensor).flatten().tolist(), strict=True)):
        if np.isfinite(value):
            encoded[i] = shortest(value) if value.dtype == np.float32 else float(value)
        elif np.isnan(value) and raw != usual_nan:
            encoded[i] = hex(raw % 2 ** (8 * tensor.itemsize))
        else:
            encoded[i] = str(value)
    return encoded.reshape(tensor.shape).tolist()


def shortest(value: np.float32) -> int | float:
    """A number that reads back as this fp32, in few digits."""
    number = float(str(value))
    # Reading rounds twice, by way of float64.
    if np.float32(number) != value and np.isfinite(value):
        return float(value)
    whole = number.is_integer() and abs(number) < 1e6 and str(number) != "-0.0"
    return int(number) if whole else number


def decode(name: str, data: Any, dtype: torch.dtype, axes: int | None) -> torch.Tensor:
    """`axes` is how many it should have, if that is known."""
    shape, flat = [], [data]
    while flat and all(isinstance(item, list) for item in flat):
        if len({len(item) for item in flat}) > 1:
            raise SetupError(f"the rows of {name} differ in length")
        shape.append(len(flat[0]))
        flat = [value for item in flat for value in item]
    axes = len(shape) if axes is None else axes
    if not flat:
        shape += [0] * (axes - len(shape))
    if len(shape) != axes:
        wanted = "a list of numbers" if axes == 1 else f"numbers in {axes} levels of brackets"
        example = f"{'[' * axes}1, 2{']' * axes}"
        raise SetupError(f"{name} should be {wanted}, as in {example}, not {data!r:.40}")

    if dtype == torch.bool:
        flat = [int(value) if isinstance(value, bool) else value for value in flat]
    raw = {i: int(v, 16) for i, v in enumerate(flat) if isinstance(v, str) and _HEX.fullmatch(v)}
    numbers = [0 if i in raw else _number(name, value) for i, value in enumerate(flat)]
    exact = torch.tensor(numbers, dtype=torch.float64)
    if dtype.is_floating_point:
        tensor = exact if dtype == torch.float64 else exact.float().to(dtype)
        limits = torch.finfo(dtype)
        in_range = tensor.double().isfinite() & (exact.abs() <= limits.max * (1 + limits.eps / 2))
        fits = in_range | exact.isnan() | (exact.isinf() & (tensor.double() == exact))
    else:
        # Not by way of float64, which would round large seeds.
        low, high = integer_limits(dtype)
        whole = [low <= n <= high and n == int(n) for n in numbers]
        fits = torch.tensor(whole, dtype=torch.bool)
        tensor = torch.tensor(
            [int(n) if ok else 0 for n, ok in zip(numbers, whole, strict=True)], dtype=dtype
        )
    for i, pattern in raw.items():
        fits[i] = pattern < 2 ** (8 * dtype.itemsize)
        if fits[i]:
            tensor[i : i + 1].view(torch.uint8)[:] = torch.tensor(
                list(pattern.to_bytes(dtype.itemsize, "little"))
            )
    if not fits.all():
        (i,) = first_index(~fits)
        raise SetupError(f"{name} holds {flat[i]!r}, which does not fit {dtype_name(dtype)}")
    return tensor.reshape(shape)


def _number(name: str, value: Any) -> int | float:
    if isinstance(value, str) and _WORDS.fullmatch(value):
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise SetupError(
            f'{name} holds {value!r:.40}, but should hold numbers, "inf", "-inf" or "nan"'
        )
    if isinstance(value, int) and abs(value) > 1e300:
        raise SetupError(f"{name} holds a number that is too large")
    return value
