"""aiter's rules for which entry serves an M."""

from collections.abc import Iterator

_BOUNDS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
# The wrappers that pass bounds of their own. Preshuffled FP4 changes its layout at M=32.
_OWN_BOUNDS = {
    "gemm_afp4wfp4_preshuffled": (4, 8, 16, 31, *_BOUNDS[4:]),
    "batched_gemm_afp4wfp4": (*_BOUNDS[1:8], 320, *_BOUNDS[8:]),
    "gemm_a16w16_gated": (64, 128, 256, 512, 2048),
    "ff_a16w16_fused": (4, 8, 64, 4096),
}


def bounds(family: str) -> tuple[int, ...]:
    """The only x for which M_LEQ_x and M_GEQ_x are looked for."""
    return _OWN_BOUNDS.get(family, _BOUNDS)


def json_buckets(family: str, m: int) -> Iterator[str]:
    """The keys that are tried, in order."""
    yield from (f"M_LEQ_{bound}" for bound in bounds(family) if m <= bound)
    yield from (f"M_GEQ_{bound}" for bound in reversed(bounds(family)) if m >= bound)
    yield "any"


def csv_buckets(m: int, n: int) -> tuple[int, int, int]:
    """The values of the column M that are tried, in order."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    coarse = 8192 if m > 8192 and n > 4096 else 1 << max(m - 1, 0).bit_length()
    return m, -(-m // step) * step, coarse
