"""Registered targets: each operation's bundled kernel, and upstream libraries behind our signature.

Each `<op>.py` here has a list ADAPTERS. An adapter function imports its library itself and uses
nothing else of its module but torch, so that a reproducer can quote it whole.
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import one_line
from kernelfuzz._core.gpus import architecture
from kernelfuzz._ops.declare import declaration
from kernelfuzz._ops.registry import FAMILIES


@dataclass(frozen=True)
class Gpus:
    """The GPUs for which a library has a kernel."""

    description: str
    architectures: tuple[str, ...]  # how their names begin


ANY_GPU = Gpus("a GPU", ("",))
NVIDIA = Gpus("an NVIDIA GPU", ("sm_",))
HOPPER = Gpus("a Hopper GPU", ("sm_90",))
AMD = Gpus("an AMD GPU", ("gfx",))

AITER_SOURCE = "never run; checked against the source of e4048607"


@dataclass(frozen=True)
class Adapter:
    name: str
    function: Callable[..., Any]
    needs: str  # a module, or module:attribute
    verified: str  # where it has run, or which source it was checked against
    gpus: Gpus = ANY_GPU
    beside: tuple[str, ...] = ()  # other packages that it needs
    vendored: str = ""  # another library's copy of what it needs, for when that is not installed

    @property
    def source(self) -> str:
        """Which of `needs` and `vendored` this environment offers."""
        copy_only = self.vendored and _installed(self.vendored) and not _installed(self.needs)
        return self.vendored if copy_only else self.needs

    @property
    def contract(self) -> Contract:
        declared = declaration(self.function)
        assert declared is not None
        assert declared.contract is not None
        return declared.contract

    def why_unavailable(self, device: str) -> str | None:
        """As far as can be told without importing the library, which takes many seconds."""
        for name in (self.source, *self.beside):
            if not _installed(name):
                return f"{_package(name)} is not installed"
        if device.partition(":")[0] not in self.contract.devices:
            return f"it needs {self.gpus.description}"
        if device != "cpu" and not architecture(device).startswith(self.gpus.architectures):
            return f"it needs {self.gpus.description}, and this one is {architecture(device)}"
        return None

    def import_library(self) -> str | None:
        """Returns what went wrong, if anything did."""
        module, _, attribute = self.source.partition(":")
        try:
            getattr(importlib.import_module(module), attribute or "__name__")
        except Exception as error:
            return f"{self.source} does not import ({one_line(error)})"
        return None

    def version(self) -> str:
        package = _package(self.source)
        version = getattr(importlib.import_module(package), "__version__", None)
        return f"{package} {version}" if version else ""


def _package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def _installed(name: str) -> bool:
    return importlib.util.find_spec(_package(name)) is not None


def adapters(op: str) -> dict[str, Adapter]:
    if op not in FAMILIES:  # a user's own operation
        return {}
    module = importlib.import_module(f"{FAMILIES[op]}.adapters.{op}")
    return {adapter.name: adapter for adapter in module.ADAPTERS}


def native_fp8(device: torch.device) -> torch.dtype:
    """The format in which this GPU's matrix units read FP8 bytes, whatever a tensor calls them."""
    return torch.float8_e4m3fnuz if architecture(device) == "gfx942" else torch.float8_e4m3fn
