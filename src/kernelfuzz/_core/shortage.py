"""Tells an exception that only means a lack of memory, whoever raised it."""

import torch

_FULL_CARD = ("error: out of memory", "]: out of memory", "BLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator has a type for it. On a shared card, another may be refused first."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _FULL_CARD)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
