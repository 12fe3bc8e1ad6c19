"""The ways to be less precise than the reference that a kernel has to declare."""

from dataclasses import dataclass

import torch

from kernelfuzz._core.errors import SetupError


@dataclass(frozen=True)
class Allowances:
    """Each term widens only the steps that it names. docs/bounds.md lists what needs no term."""

    tf32: bool = False  # matrix products cut their fp32 operands to 10 bits of mantissa
    intermediates: torch.dtype | None = None  # any step but an accumulation may round to this
    tanh_bits: int | None = None  # tanh, and sigmoid through it, are good to 2^-bits
    accumulator_bits: int | None = None  # matrix products keep this many bits of a running sum
    one_pass_variance: bool = False  # a variance is computed as E[x²] - E[x]²

    def __post_init__(self) -> None:
        if self.intermediates not in (None, torch.float16, torch.bfloat16):
            raise SetupError(
                f"intermediates is torch.float16 or torch.bfloat16, not {self.intermediates!r}"
            )
        for name in ("tanh_bits", "accumulator_bits"):
            bits = getattr(self, name)
            if bits is not None and not (type(bits) is int and 1 <= bits <= 24):
                raise SetupError(f"{name} is a whole number from 1 to 24, not {bits!r}")
