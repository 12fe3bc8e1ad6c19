"""The narrow number formats and the byte orders that kernels keep them in."""

import torch

ROUNDOFF = 2.0**-24  # of fp32
# Twice the smallest normal fp32, as a computed value may fall on either side of it.
UNDERFLOW = 2.0**-125
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
NAN_CODE = {torch.float8_e4m3fn: 0xFF, torch.float8_e4m3fnuz: 0x80, torch.uint8: 0xFF}
MX_GROUP = 32  # elements that share an e8m0 scale
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def from_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.float().double()


def from_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    powers = ((exponents.long() + (1023 - 127)) << 52).view(torch.float64)
    return torch.where(exponents == 255, torch.nan, powers)


def from_e2m1(pairs: torch.Tensor) -> torch.Tensor:
    """[..., D/2] bytes give [..., D] values. The even element is the low nibble."""
    magnitudes = torch.tensor(_E2M1, dtype=torch.float64, device=pairs.device)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


def from_mxfp4(pairs: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    return from_e2m1(pairs) * from_e8m0(exponents).repeat_interleave(MX_GROUP, -1)


def shuffle(matrices: torch.Tensor) -> torch.Tensor:
    """[..., N, K] bytes in 16 × 16 tiles, as aiter's `shuffle_weight` leaves them."""
    *batch, rows, columns = matrices.shape
    tiles = matrices.reshape(*batch, rows // 16, 16, columns // 16, 16)
    return tiles.transpose(-3, -2).reshape(matrices.shape)


def unshuffle(matrices: torch.Tensor) -> torch.Tensor:
    *batch, rows, columns = matrices.shape
    tiles = matrices.reshape(*batch, rows // 16, columns // 16, 16, 16)
    return tiles.transpose(-3, -2).reshape(matrices.shape)


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """[R, C] bytes in 32 × 8 tiles, as aiter's `shuffle_scale` leaves them if it need not pad."""
    rows, columns = scales.shape
    tiles = scales.reshape(rows // 32, 2, 16, columns // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns)


def unshuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    rows, columns = scales.shape
    tiles = scales.reshape(rows // 32, columns // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, columns)


def lowest_bit(values: torch.Tensor) -> torch.Tensor:
    """The largest power of two that divides each float64; infinity for 0."""
    size = values.abs()
    word = size.view(torch.int64)
    # Clearing the last set bit takes that much off, unless the bit is the exponent's.
    rest = (word & (word - 1)).view(torch.float64).masked_fill_(word << 12 == 0, 0)
    return (size - rest).masked_fill_(word == 0, torch.inf)
