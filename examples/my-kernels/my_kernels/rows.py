"""What the kernels share."""

import triton
import triton.language as tl


def block_for(width):
    return min(triton.next_power_of_2(width), 4096)


@triton.jit
def load_block(ptr, stride_row, stride_col, offs, width, other):
    """Part of this program's row, in fp32."""
    row = tl.program_id(0).to(tl.int64)
    ptrs = ptr + row * stride_row + offs.to(tl.int64) * stride_col
    return tl.load(ptrs, mask=offs < width, other=other).to(tl.float32)
