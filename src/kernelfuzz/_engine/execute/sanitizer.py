"""Runs a fork server, and so its workers, under one of compute-sanitizer's tools."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from kernelfuzz._core.case import SANITIZERS
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import rows_before
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Report
from kernelfuzz._engine.execute.messages import Source
from kernelfuzz._engine.execute.sanitizer_log import complaint_in, fault_in

SLOWER = 12  # than an ordinary call may be, before it is given up
_LARGEST = 2**19  # elements; each thread of a faulty kernel may get a report of its own
_QUIET_SECONDS = 0.02
_OPTIONS = (
    "--target-processes=all",
    "--launch-timeout=0",  # the server may wait for long before it starts a worker
    "--max-connections=256",  # a port on loopback for each process, of all runs on this host
    "--require-cuda-init=no",
    "--print-limit=0",  # the limit counts the reports of all cases together
    "--show-backtrace=device",
    "--strip-paths=no",
    "--destroy-on-device-error=kernel",
)
_OWN_OPTIONS = {
    # Libraries probe the driver with calls that fail. The padding keeps allocations apart.
    "memcheck": ("--report-api-errors=no", "--padding=4096"),
    "racecheck": (),
    # A correct wrapper may copy an output of which some part is unspecified.
    "initcheck": ("--check-api-memory-access=no",),
}


def _program() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _is_nvidia(device: str) -> bool:
    return device != "cpu" and not torch.version.hip


def why_unavailable(device: str) -> str | None:
    if not _is_nvidia(device):
        return "compute-sanitizer needs an NVIDIA GPU"
    return None if _program() else "compute-sanitizer is neither on PATH nor in $CUDA_HOME/bin"


def require(device: str) -> None:
    if why := why_unavailable(device):
        raise SetupError(f"cannot sanitize on {device}: {why}")


def is_affordable(source: Source) -> bool:
    return source.size <= _LARGEST and not rows_before(source.layouts)


def conclude(report: Report) -> None:
    """A clean run has to mean that every tool has checked something."""
    unused = [tool for tool in SANITIZERS if not report.coverage[f"sanitizer: {tool}"]]
    if unused and not (report.findings or report.interrupted or report.errors):
        report.errors.append(f"no case was checked under {' or '.join(unused)}")


class Sanitizer:
    # With its cache, torch would hand out pieces of one large block, which it has used before.
    variables = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        self._read = 0

    @property
    def command(self) -> list[str]:
        log = f"--log-file=/proc/{os.getpid()}/fd/{self._log.fileno()}"
        return [str(_program()), f"--tool={self.tool}", log, *_OPTIONS, *_OWN_OPTIONS[self.tool]]

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """What is reported while a worker loads its target is about no case."""
        try:
            yield
        finally:
            self._news()

    def _news(self) -> str:
        """What it has printed since the last time. Raises if it says that it cannot work."""
        descriptor, size = self._log.fileno(), -1
        while size != (size := os.fstat(descriptor).st_size):  # another process prints it
            time.sleep(_QUIET_SECONDS)
        text = os.pread(descriptor, size - self._read, self._read).decode(errors="replace")
        self._read = size
        if complaint := complaint_in(text):
            raise SetupError(f"compute-sanitizer's {self.tool} cannot check this: {complaint}")
        return text

    def verdict(self, outcome: Outcome) -> Outcome:
        """Only its own reports count, as a target may be slow or fail because it is watched."""
        if fault := fault_in(self._news(), self.tool):
            return replace(outcome, fault=fault, skipped=None)
        if outcome.fault:
            return Outcome(skipped=f"under {self.tool}, the target {outcome.fault.cause}")
        return outcome
