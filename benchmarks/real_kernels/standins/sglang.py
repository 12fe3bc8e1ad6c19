"""Stands in for SGLang's top-level package, so that its Triton kernels import with torch alone."""

import torch
from standin import module


def _core_count() -> int:
    return _card().multi_processor_count if torch.cuda.is_available() else 0


def _card():
    return torch.cuda.get_device_properties()


def _no() -> bool:
    return False


module("sglang.srt.utils", is_hip=_no, get_device_core_count=_core_count)
module("sglang.kernels.jit.utils", get_jit_cuda_arch=_card, is_hip_runtime=_no, is_musa_runtime=_no)
