"""Naming and describing devices. ROCm's torch calls its GPUs "cuda" too."""

import platform
import re
from importlib.metadata import version

import torch
import triton

from kernelfuzz._errors import SetupError


def available_devices() -> list[str]:
    return [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]


def resolve_device(name: str | None) -> str:
    """The first GPU if none is named, or else the CPU."""
    available = available_devices()
    if name is None:
        return available[0]
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise SetupError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    device = "cuda:0" if name == "cuda" else name
    if device not in available:
        raise SetupError(f"device {name} is missing; this machine has {', '.join(available)}")
    return device


def describe_device(device: str) -> str:
    return (
        "CPU, with Triton's interpreter" if device == "cpu" else torch.cuda.get_device_name(device)
    )


def environment(device: str) -> dict[str, str]:
    return {
        "device": describe_device(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "kernelfuzz": version("kernelfuzz"),
    }


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
