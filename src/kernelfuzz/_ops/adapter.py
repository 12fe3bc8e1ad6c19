"""Registered targets: each operation's bundled kernel, and upstream libraries behind our signature.

Each `<op>.py` here has a list ADAPTERS. An adapter function imports its library itself and uses
nothing else of its module but torch, so that a reproducer can quote it whole.
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import one_line
from kernelfuzz._ops.catalogue import FAMILIES
from kernelfuzz._ops.declare import declaration


@dataclass(frozen=True)
class Adapter:
    name: str
    function: Callable[..., Any]
    needs: str  # a module, or module:attribute
    verified: str  # where it has run, or which source it was checked against

    @property
    def package(self) -> str:
        return self.needs.partition(":")[0].partition(".")[0]

    @property
    def contract(self) -> Contract:
        declared = declaration(self.function)
        assert declared is not None
        return declared.contract

    def why_unavailable(self, device: str) -> str | None:
        """As far as can be told without importing the library, which takes many seconds."""
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed"
        if device.partition(":")[0] not in self.contract.devices:
            return "it needs a GPU"
        return None

    def import_library(self) -> str | None:
        """Returns what went wrong, if anything did."""
        module, _, attribute = self.needs.partition(":")
        try:
            getattr(importlib.import_module(module), attribute or "__name__")
        except Exception as error:
            return f"{self.needs} does not import ({one_line(error)})"
        return None

    def version(self) -> str:
        version = getattr(importlib.import_module(self.package), "__version__", None)
        return f"{self.package} {version}" if version else ""


def adapters(op: str) -> dict[str, Adapter]:
    if op not in FAMILIES:  # a user's own operation
        return {}
    module = importlib.import_module(f"{FAMILIES[op]}.adapters.{op}")
    return {adapter.name: adapter for adapter in module.ADAPTERS}
