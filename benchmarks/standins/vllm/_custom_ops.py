"""Registers vLLM's CUDA operators as torch.ops._C, as the real module does."""

from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).with_name("_C_stable_libtorch.abi3.so"))
