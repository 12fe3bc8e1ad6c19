"""Writes to a KV cache: correct kernels, and faulty ones of each kind."""

import torch
import triton
import triton.language as tl

import kernelfuzz

E4M3 = torch.float8_e4m3fn
with_scales = kernelfuzz.target("cache_write", options=("k_scale", "v_scale"))


def raw(tensor):
    """Not every operator takes FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor


def saturated(values):
    return values.clamp(-448, 448).to(E4M3)


def scatter(tokens, cache, slots):
    live, block_size = slots >= 0, cache.shape[1]
    raw(cache)[slots[live] // block_size, slots[live] % block_size] = raw(tokens)[live]


def quantising(convert):
    """A kernel that stores `convert(tokens, scale)` in an FP8 cache."""

    @with_scales
    def kernel(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
        for tokens, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
            scatter(tokens if scale is None else convert(tokens, scale), cache, slots)

    return kernel


reference = quantising(lambda tokens, scale: saturated(tokens.float() / scale))
divides_in_16_bits = quantising(lambda tokens, scale: saturated(tokens / scale))


@kernelfuzz.target("cache_write", options=("k_scale", "v_scale"), reserved_slot=0, nan_padding=True)
def by_gathering(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    """Each slot fetches its token, by a reciprocal, and the whole cache is written again."""
    owners = torch.full((k_cache.shape[0] * k_cache.shape[1],), -1, device=k.device)
    owners[slots] = torch.arange(len(slots), device=k.device)
    owners[0] = -1
    owners = owners.view(k_cache.shape[:2])
    for tokens, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)) if len(k) else ():
        tokens = tokens if scale is None else saturated(tokens.float() * (1 / scale))
        taken = (owners >= 0)[..., None, None]
        raw(cache).copy_(torch.where(taken, raw(tokens)[owners], raw(cache)))


@kernelfuzz.target("cache_write", nan_padding=True)
def run_by_run(k, v, k_cache, v_cache, slots):
    """It copies the tokens that follow each other in one block together."""
    slots, block_size, start = slots.tolist(), k_cache.shape[1], 0
    for end, slot in enumerate([*slots, -1][1:], 1):
        if slot > 0 and slot == slots[end - 1] + 1 and slot % block_size:
            continue
        if slots[start] >= 0:
            block, first = divmod(slots[start], block_size)
            k_cache[block, first : first + end - start] = k[start:end]
            v_cache[block, first : first + end - start] = v[start:end]
        start = end


CORRECT = ["reference", "divides_in_16_bits", "by_gathering", "run_by_run"]


@triton.jit
def _store_rows(tokens, cache, slots, block_stride, P, WIDTH, BLOCK: tl.constexpr):
    slot = tl.load(slots + tl.program_id(0)).to(tl.int32)
    columns = tl.arange(0, BLOCK)
    inside = (columns < WIDTH) & (slot >= 0)
    row = tl.load(tokens + tl.program_id(0) * WIDTH + columns, inside)
    tl.store(cache + (slot // P * block_stride + slot % P * WIDTH) + columns, row, inside)


def multiplies_slots_in_32_bits(k, v, k_cache, v_cache, slots):
    """Only blocks that lie far apart take the Triton kernel, which keeps the interpreter short."""
    for tokens, cache in ((k, k_cache), (v, v_cache)):
        if cache.stride(0) < 2**24 or not cache[0].is_contiguous() or not len(k):
            scatter(tokens, cache, slots)
            continue
        width = tokens[0].numel()
        sizes = cache.stride(0), cache.shape[1], width, triton.next_power_of_2(width)
        _store_rows[(len(k),)](tokens.contiguous(), cache, slots.contiguous(), *sizes)


def _wrapping(limit, k, v, k_cache, v_cache, slots):
    """Tokens whose offset reaches `limit` are lost."""
    offsets = slots // k_cache.shape[1] * k_cache.stride(0)
    reference(k, v, k_cache, v_cache, slots.masked_fill(offsets >= limit, -1))


def wraps_an_unsigned_offset(*args):
    _wrapping(2**32, *args)


def wraps_in_a_packed_cache(k, v, k_cache, v_cache, slots):
    """It takes packed caches only, so no stride can stand in for the size."""
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        raise ValueError("the caches must be contiguous")
    _wrapping(2**32, k, v, k_cache, v_cache, slots)


def keeps_block_ids_in_16_bits(k, v, k_cache, v_cache, slots):
    wrapped = slots % (2**16 * k_cache.shape[1])
    reference(k, v, k_cache, v_cache, torch.where(slots < 0, slots, wrapped))


def _as_if_packed(cache, kept=0):
    """It keeps the strides of so many axes."""
    packed = torch.empty(cache.shape, device="meta").stride()
    return cache.as_strided(cache.shape, (*cache.stride()[:kept], *packed[kept:]))


def ignores_the_block_stride(k, v, k_cache, v_cache, slots):
    """Wrong where K and V are interleaved by block."""
    near = [
        _as_if_packed(c) if c[0].is_contiguous() and c.stride(0) < 2**24 else c
        for c in (k_cache, v_cache)
    ]
    reference(k, v, *near, slots)


def ignores_heads_first(k, v, k_cache, v_cache, slots):
    caches = [
        _as_if_packed(c, kept=1) if c[0].transpose(0, 1).is_contiguous() else c
        for c in (k_cache, v_cache)
    ]
    reference(k, v, *caches, slots)


def gives_v_the_stride_of_k(k, v, k_cache, v_cache, slots):
    if k.is_contiguous() and v.stride(0) < 2**24 and v.stride(2) == 1:
        v = v.as_strided(v.shape, k.stride())
    reference(k, v, k_cache, v_cache, slots)


def writes_padding_to_the_last_slot(k, v, k_cache, v_cache, slots):
    reference(k, v, k_cache, v_cache, slots % (k_cache.shape[0] * k_cache.shape[1]))


def skips_slot_0(k, v, k_cache, v_cache, slots):
    reference(k, v, k_cache, v_cache, slots.masked_fill(slots == 0, -1))


@kernelfuzz.target("cache_write", reserved_slot=0)
def writes_the_reserved_slot(*args):
    reference(*args)


def stops_at_the_first_padding(k, v, k_cache, v_cache, slots):
    reference(k, v, k_cache, v_cache, slots.masked_fill((slots < 0).cumsum(0) > 0, -1))


def masks_the_position(k, v, k_cache, v_cache, slots):
    """slot & (P - 1), for slot % P."""
    size = k_cache.shape[1]
    moved = slots // size * size + (slots & (size - 1))
    reference(k, v, k_cache, v_cache, torch.where(slots < 0, slots, moved))


def judges_a_run_by_its_ends(k, v, k_cache, v_cache, slots):
    tiles = [
        tile[0] + torch.arange(8, device=k.device)
        if len(tile) == 8 and tile.min() >= 0 and tile[-1] - tile[0] == 7
        else tile
        for tile in slots.split(8)
    ]
    reference(k, v, k_cache, v_cache, torch.cat(tiles))


def has_one_tile_of_4096(k, v, k_cache, v_cache, slots):
    heads = slice(4096 // k.shape[2])
    reference(k[:, heads], v[:, heads], k_cache[:, :, heads], v_cache[:, :, heads], slots)


def loses_the_sign_of_zero(k, v, k_cache, v_cache, slots):
    reference(k, v + 0.0, k_cache, v_cache, slots)


multiplies_by_the_scale = quantising(lambda tokens, scale: saturated(tokens.float() * scale))
assigns_values_to_bytes = quantising(
    lambda tokens, scale: saturated(tokens.float() / scale).float().long().byte().view(E4M3)
)
saturates_at_240 = quantising(
    lambda tokens, scale: saturated((tokens.float() / scale).clamp(-240, 240))
)


@quantising
def does_not_saturate(tokens, scale):
    quotient = tokens.float() / scale
    return raw(saturated(quotient)).masked_fill(quotient.abs() > 464, 0x7F).view(E4M3)


@quantising
def truncates_to_fp8(tokens, scale):
    return saturated(((tokens.float() / scale).view(torch.int32) & -(2**20)).view(torch.float32))


@quantising
def flushes_subnormal_codes(tokens, scale):
    quotient = tokens.float() / scale
    return saturated(quotient.masked_fill(quotient.abs() < 2**-6, 0))


@with_scales
def scales_v_like_k(*args, k_scale=None, v_scale=None):
    reference(*args, k_scale=k_scale, v_scale=k_scale)


# engine/test_detection.py takes this one through a worker, and ops/test_kv_cache.py has the rest.
FAULTY = {"multiplies_slots_in_32_bits": "memory wrong"}
