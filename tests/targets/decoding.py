"""Narrow numbers decoded by arithmetic, with the errors that pow and exp2 may have on a GPU."""

import torch


def inexact_power(exponents, dtype, ulps):
    """2^exponents, `ulps` too low for a third of the exponents and as much too high for a third."""
    exponents = exponents.long()
    exact = ((exponents + 1023) << 52).view(torch.float64).to(dtype)
    words = exact.view(torch.int64 if dtype == torch.float64 else torch.int32)
    return (words + ulps * (exponents % 3 - 1).to(words.dtype)).view(dtype)


def inexact_fp8(values, dtype, ulps):
    """Integers come out exact, as they have no exponent to decode."""
    if not values.is_floating_point():
        return values.to(dtype)
    mantissas, exponents = values.float().frexp()
    return mantissas.to(dtype) * inexact_power(exponents, dtype, ulps)
