"""The limits that several launchers assume without checking, as terms of a contract."""

import torch

CONTIGUOUS = ("offset", "fenced")
ROW_STRIDES = (*CONTIGUOUS, "padded", "shared")
ANY_STRIDES = (*ROW_STRIDES, "inner_padded", "strided", "transposed", "permuted")
# The three above leave out offsets past 2**31, which these two layouts bring.
HUGE_BATCH, HUGE_STRIDE = "huge_batch", "huge_stride"
HUGE_ROW_STRIDES = (*ROW_STRIDES, HUGE_BATCH, HUGE_STRIDE)

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)

# Triton's largest block has 2**20 elements, and one of more than 2**16 takes minutes to compile.
ONE_BLOCK = range(1, 2**16 + 1)
POWERS_OF_TWO = [2**n for n in range(13)]


def contiguous(*positions):
    """For `accepts`, where only some of the arguments may have strides."""
    return lambda *args: all(args[i] is None or _is_packed(args[i]) for i in positions)


def _is_packed(x):
    """Unlike `is_contiguous`, it minds the stride of an axis of size 1, which a kernel may use."""
    return x.stride() == torch.empty(x.shape, device="meta").stride()
