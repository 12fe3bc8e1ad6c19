"""Naming and describing devices. ROCm's torch calls its GPUs "cuda" too."""

import contextlib
import functools
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import torch

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.gpus import architecture
from kernelfuzz._core.requirements import check_requirements, installed_version

check_requirements()  # every front end names its device before anything imports Triton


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


def devices_by_kind() -> list[list[str]]:
    """The GPUs of each model, or else the CPU."""
    kinds: dict[str, list[str]] = {}
    for device in available_devices()[:-1]:
        kinds.setdefault(describe_device(device), []).append(device)
    return list(kinds.values()) or [["cpu"]]


def environment(device: str) -> dict[str, str]:
    return {
        "device": describe_device(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
        # These two decide what a seed means.
        **{name: version(name) for name in ("kernelfuzz", "numpy")},
        **({} if device == "cpu" else _toolkit(device)),
    }


def _toolkit(device: str) -> dict[str, str]:
    hip = torch.version.hip
    toolkit = {"rocm": hip} if hip else {"cuda": str(torch.version.cuda)}
    return {"architecture": architecture(device), **toolkit}


@functools.cache
def driver(device: str) -> dict[str, str]:
    """Its version, which torch does not tell."""
    if device == "cpu":
        return {}
    found = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if torch.version.hip:
            module = Path("/sys/module/amdgpu/version")  # the one built into Linux has none
            found = module.read_text() if module.exists() else f"Linux {platform.release()}"
        else:
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            found = subprocess.check_output(query, text=True, timeout=60)
    return {"driver": found.partition("\n")[0] or "unknown"}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
