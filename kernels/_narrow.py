"""FP8 and MXFP4 operands for `tl.dot`.

A format that the GPU lacks arrives as bytes and is widened to 16 bits by hand, which is exact.
Hopper has neither e4m3fnuz nor FP4.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_NAMES = {FP8[0]: "e4m3fn", FP8[1]: "e4m3fnuz", torch.uint8: "mxfp4"}


def format_of(dtype: torch.dtype, device: torch.device) -> str:
    """Its name, or "native" if the tensor cores take it as it is."""
    native = {"gfx942": FP8[1], "gfx950": FP8[0]}.get(_runtime.architecture(device))
    if _runtime.capability(device) >= 89:
        native = FP8[0]
    return "native" if dtype in (native, torch.int8) else _NAMES[dtype]


def passed(tensor: torch.Tensor, format_name: str) -> torch.Tensor:
    return tensor if format_name == "native" else tensor.view(torch.uint8)


@triton.jit
def from_fp8(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """s eeee mmm becomes the fp16 s 0eeee mmm0000000, and a product corrects the bias."""
    if FORMAT != "native":
        wide = codes.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
        codes = half * (256.0 if FORMAT == "e4m3fn" else 128.0)
    return codes


@triton.jit
def to_fp8(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What to store for fp32 values within the format's range. Ties round to even."""
    if FORMAT != "native":
        least: tl.constexpr = 2.0**-6 if FORMAT == "e4m3fn" else 2.0**-7  # its smallest normal
        size = tl.abs(values)
        # Beside 2^20 times the value's own power of two, fp32 keeps three bits of its fraction.
        power = (tl.maximum(size, least).to(tl.int32, bitcast=True) & 0x7F800000) + (20 << 23)
        large = power.to(tl.float32, bitcast=True)
        rounded = (size + large) - large
        # With its smallest normal at fp16's, it is the fp16 0 0eeee mmm0000000.
        code = (rounded * (2.0**-14 / least)).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
        sign = (values.to(tl.uint32, bitcast=True) >> 24) & 0x80
        if FORMAT == "e4m3fnuz":  # where -0 is NaN
            sign = tl.where(code == 0, 0, sign)
        values = (code | sign).to(tl.uint8)
    return values


@triton.jit
def from_e8m0(exponents: tl.tensor) -> tl.tensor:
    """Byte 0 is 2^-127, which bf16 holds as a subnormal."""
    return (
        tl.maximum(exponents.to(tl.uint16) << 7, 0x40).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    )


@triton.jit
def from_e2m1(nibbles: tl.tensor) -> tl.tensor:
    """s ee m becomes the bf16 s 000000ee m000000: the product makes a copy for either part."""
    tiny = ((nibbles.to(tl.uint16) * 0x1040) & 0x81C0).to(tl.bfloat16, bitcast=True)
    return tiny * tl.full((), 0x7E80, tl.uint16).to(tl.bfloat16, bitcast=True)  # 2^126
