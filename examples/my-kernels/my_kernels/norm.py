import torch
import triton
import triton.language as tl

from my_kernels.rows import block_for, load_block


@triton.jit
def _rms_norm(out_ptr, x_ptr, weight_ptr, stride_row, stride_col, width, eps, BLOCK: tl.constexpr):
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        x = load_block(x_ptr, stride_row, stride_col, start + tl.arange(0, BLOCK), width, 0.0)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    out_ptr += tl.program_id(0).to(tl.int64) * width
    for start in range(0, width, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = load_block(x_ptr, stride_row, stride_col, offs, width, 0.0)
        weight = load_block(weight_ptr, 0, 1, offs, width, 0.0)
        tl.store(out_ptr + offs, x * scale * weight, mask=offs < width)


def rms_norm(x, weight, eps):
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=x.dtype, device=x.device)
    _rms_norm[(rows,)](out, x, weight.contiguous(), *x.stride(), width, eps, block_for(width))
    return out
