"""The description of `gemm`."""

import torch

from kernelfuzz._inputs.half_matrices import operands
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import gemm as oracle

operation(
    "gemm",
    summary="a GEMM in bf16 or fp16, with a bias",
    arguments={
        "a": tensor("M", "K", dtypes=[torch.bfloat16, torch.float16]),
        "b": tensor("N", "K", dtypes="a"),
        "bias": tensor("N", dtypes="a", optional=True),
        **{name: _gemm.SCALARS[name] for name in ("out_dtype", "split_k")},
    },
    outputs=_gemm.OUTPUTS,
    batch="M",
    long_axis="N",
    contract=oracle.HalfGemmContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[operands],
    shared_inputs=False,
    sizes={**_gemm.SIZES, "K": _gemm.DEPTHS},
    shapes=_gemm.in_tiles,
    cost=_gemm.cost,
    priorities=_gemm.ends_of_k,
)
