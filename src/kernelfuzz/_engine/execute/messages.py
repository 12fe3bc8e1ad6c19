"""What passes between a worker and its parent."""

import io
import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal, Protocol

import numpy as np
import torch

from kernelfuzz._core.case import Args, Sanitizer, bits
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.layout import Layouts
from kernelfuzz._core.trace import Configs

BRIEF = 1 / 16  # the effort for three cases in four, so that there can be many

# What an outcome holds only on request, as it takes time.
Extra = Literal["checksums", "answer", "picture", "trace"]
Made = tuple[Args, set[str]]  # with the kinds of input that they hold


class Source(Protocol):
    """A stored case, or the few numbers from which one is made."""

    @property
    def layouts(self) -> Layouts: ...

    @property
    def size(self) -> int: ...

    @property
    def shared(self) -> bool: ...

    @property
    def configs(self) -> Configs | int:
        """For autotuned kernels, or a turn, in which each takes the next of its own."""

    @property
    def sanitizer(self) -> Sanitizer: ...

    def expand(self, device: torch.device) -> Args: ...


@dataclass(frozen=True)
class Start:
    op: str
    target: str
    device: str
    path: list[str]
    folder: str
    variables: Mapping[str, str]
    rivals: tuple[str, ...] = ()  # other operations that the target might be meant for
    definitions: tuple[str, ...] = ()  # the modules that define those of them that are a user's
    pickles: Mapping[str, bytes] = field(default_factory=dict)  # of a packed target or operation
    bundled: bool = False  # `op` is the bundled one, even if a definition takes its name


@dataclass(frozen=True)
class Ready:
    contract: Contract
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Job:
    source: Source
    alpha: float
    effort: float
    patience: float
    extras: Collection[Extra] = ()
    following: Source | None = None  # announces a large case that is likely to come next
    was_announced: bool = False  # `source` is the one that this process was last told of
    made: Made | None = None  # from `source`, if the parent has done that


class _Pickler(pickle.Pickler):
    # Torch's own reductions cannot load FP8, or else go through shared memory.
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return _rebuild, (bits(obj).cpu().numpy(), obj.dtype)
        return NotImplemented


def _rebuild(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype)


def send(connection: Connection, message: object) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    connection.send_bytes(buffer.getbuffer())
