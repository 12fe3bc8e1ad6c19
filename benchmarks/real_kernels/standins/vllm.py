"""What the trials' pieces of vLLM import, beyond the stand-in that the other benchmarks use."""

import torch
from standin import module
from vllm.platforms import current_platform

current_platform.is_xpu = lambda: False
current_platform.fp8_dtype = lambda: torch.float8_e4m3fn
current_platform.get_device_capability = torch.cuda.get_device_capability
module("vllm.sampling_params", MAX_LOGPROB_TOKEN_IDS=None, SamplingParams=object)
module("vllm.v1.outputs", LogprobsTensors=object)
module("vllm.v1.worker.gpu.buffer_utils", StagedWriteTensor=object, UvaBackedTensor=object)
