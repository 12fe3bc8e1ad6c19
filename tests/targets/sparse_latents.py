"""Sparse MLA: correct kernels, and faulty ones."""

import math
from dataclasses import replace

import kernelfuzz

from targets.reported.masking import wraps
from targets.softmaxes import Rows, flash, textbook, two_passes


def taking(*options, **terms):
    return kernelfuzz.target("sparse_mla", options=options, **terms)


def gathering(q, kv, ids, scale, softmax=textbook, seen=None, sinks=None, return_lse=False, **more):
    """A skipped id reads the last row, which is masked."""
    k, seen = kv[ids.long()][:, None], ids >= 0 if seen is None else seen
    sinks = None if sinks is None else sinks[:, None]
    rows = Rows(q[:, None], k, k[..., :512], seen[:, None, None], scale, sinks=sinks, **more)
    out, lse = softmax(rows)
    return (out[:, 0].to(q.dtype), lse[:, 0]) if return_lse else out[:, 0].to(q.dtype)


@taking("sinks", "return_lse", empty_rows="zero", nan_padding=True)
def reference(*args, **options):
    def without_nan(r):
        k = r.k.masked_fill(~r.seen.mT, 0)
        return textbook(replace(r, k=k, v=k[..., :512]))

    return gathering(*args, softmax=without_nan, **options)


@taking("sinks", "return_lse", empty_rows="ignored")
def online_in_splits(*args, **options):
    return gathering(*args, softmax=flash, splits=3, **options)


@taking("sinks", "return_lse")
def sorts_its_ids(q, kv, ids, scale, **options):
    ids = ids.sort().values
    return gathering(q, kv, ids.clamp(min=0), scale, two_passes, ids >= 0, **options)


CORRECT = ("reference", "online_in_splits", "sorts_its_ids")


def takes_a_skipped_id_for_the_last_row(q, kv, ids, scale):
    return gathering(q, kv, ids, scale, seen=ids >= -1)


def stops_at_the_first_skipped_id(q, kv, ids, scale):
    return gathering(q, kv, ids, scale, seen=(ids >= 0).cumprod(1).bool())


def skips_row_zero(q, kv, ids, scale):
    return gathering(q, kv, ids, scale, seen=ids > 0)


def subtracts_infinities_after_a_skipped_tile(q, kv, ids, scale):
    spoilt = (ids[:, :64] < 0).all(1)
    return gathering(q, kv, ids, scale).masked_fill(spoilt[:, None, None], math.nan)


def keeps_ids_in_16_bits(q, kv, ids, scale):
    return gathering(q, kv, ids.short(), scale)


def wraps_a_rows_offset(q, kv, ids, scale):
    return gathering(q, kv, ids.masked_fill(wraps(kv)[ids.long()] & (ids >= 0), 0), scale)


def wraps_in_packed_rows(q, kv, ids, scale):
    if not kv.is_contiguous():
        raise ValueError("kv must be contiguous")
    return gathering(q, kv, ids.masked_fill(ids.long() * kv.shape[1] >= 2**32, 0), scale)


@taking("sinks")
def scales_its_sinks(q, kv, ids, scale, sinks=None):
    return gathering(q, kv, ids, scale, sinks=None if sinks is None else sinks * scale)


FAULTY = {"subtracts_infinities_after_a_skipped_tile": "invalid"}
