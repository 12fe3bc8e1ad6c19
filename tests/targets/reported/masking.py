"""Masking faults at the thresholds of their reports."""

import os

import torch

from targets.masks import reference


def _unless(skipped, logits, k, p):
    return torch.where(skipped[:, None], logits, reference(logits, k, p))


def wraps(tensor, unit=1):
    """The rows whose offset no signed 32-bit integer holds. `unit` is 1, or an element's bytes."""
    return torch.arange(len(tensor), device=tensor.device) * tensor.stride(0) * unit >= 2**31


def wraps_a_row_offset(logits, k, p):
    return _unless(wraps(logits), logits, k, p)


def wraps_an_unsigned_packed_offset(logits, k, p):
    """It takes packed rows only, so no stride can stand in for the size."""
    if not logits.is_contiguous():
        raise ValueError("logits must be contiguous")
    # The bundled kernel does the work, as plain torch has no room for it at this size.
    from kernelfuzz.kernels.top_k_top_p import top_k_top_p

    reached = slice(-(-(2**32) // logits.shape[1]))
    top_k_top_p(*(None if x is None else x[reached] for x in (logits, k, p)))
    return logits


def bisects_from_minus_infinity(logits, k, p):
    if k is not None:
        searched = logits[k < logits.shape[1]]
        low, high = searched.amin(1), searched.amax(1)
        while (low == -torch.inf).any():
            low = low / 2 + high / 2
    return reference(logits, k, p)


def loads_misaligned_vectors(logits, k, p):
    """It copes with any width, but takes the first row's address for a multiple of 16."""
    if logits.numel() and logits.data_ptr() % 16:
        os.abort()
    return reference(logits, k, p)


def skips_a_row_whose_pivot_is_its_maximum(logits, k, p):
    if k is None:
        return reference(logits, k, p)
    tied = (logits == logits.amax(1, keepdim=True)).sum(1)
    return reference(logits, torch.where(tied > k, logits.shape[1], k), p)


# Those that show soon enough for test_detection.py, with their kinds of failure.
FAULTY = {
    "wraps_a_row_offset": "wrong",
    "bisects_from_minus_infinity": "hang",
    "loads_misaligned_vectors": "crash",
    "skips_a_row_whose_pivot_is_its_maximum": "wrong",
}
