"""The limits that several launchers assume without checking, as terms of a contract."""

CONTIGUOUS = ("offset", "fenced")
ROW_STRIDES = (*CONTIGUOUS, "padded", "shared")
ANY_STRIDES = (*ROW_STRIDES, "inner_padded", "strided", "transposed", "permuted")
# The three above leave out offsets past 2**31, which these two layouts bring.
HUGE_BATCH, HUGE_STRIDE = "huge_batch", "huge_stride"

# Triton's largest block has 2**20 elements, and one of more than 2**16 takes minutes to compile.
ONE_BLOCK = range(1, 2**16 + 1)
