"""Whether an entry's tiles and split-K fit its shape, by what aiter's kernels do with them."""

import re
from collections.abc import Iterator, Sequence

from kernelfuzz._tools.tuned.remarks import Remark
from kernelfuzz.kernels._table_entry import Entry

_FP4_GROUP = 32  # elements to a scale
_BLOCK_SCALE = 128  # likewise, for 8-bit weights
_SHUFFLED_SCALES = 8 * _FP4_GROUP  # they are shuffled in runs of 8
_ASSEMBLY_TILE_K = {8: 128, 4: 256}  # by the width of the weights
# A Composable Kernel instance is named for its threads and its tile: 256x16x64x512 is ×M×N×K.
_CK_TILE = re.compile(r"a\dw\d_([a-z_]+)(?:_\d+x\d+x\d+)?_\d+x\d+x([1-9]\d*)x([1-9]\d*)_")


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _shape_misfits(entry: Entry) -> Iterator[Remark]:
    n, k = entry.n, entry.k_elements
    if k and entry.bits == 4 and k % _FP4_GROUP:
        yield Remark(entry, "shape", f"K={k} is no whole number of scale groups of {_FP4_GROUP}")
    elif n and k and entry.bits and "preshuffle" in entry.family:
        k_bytes = k * entry.bits // 8
        if n % 16 or k_bytes % 32:
            why = f"N={n} by {k_bytes} bytes cannot be preshuffled, which takes 16 by 32 at a time"
            yield Remark(entry, "shape", why)


def _split_misfits(entry: Entry, setting: str, splits: int, tile: int) -> Iterator[Remark]:
    """Launchers round each split up to whole tiles and drop or pad the rest.

    That makes up for the next power of two. More than that was not tuned for this K.
    """
    k = entry.k_elements
    if k is None or splits == 1 or k % (splits * tile) == 0:
        return
    tiles = _ceil_div(k, tile)
    if splits > tiles:
        why = f"{setting} makes {splits} splits, but K={k} has tiles of {tile} for {tiles}"
        yield Remark(entry, "split-K", why, masked=splits < 2 * tiles)
    else:
        why = (
            f"{setting} does not divide K={k} into equal runs of tiles of {tile}; aiter adjusts it"
        )
        yield Remark(entry, "split-K", why, masked=True)


def row_misfits(entry: Entry) -> Iterator[Remark]:
    yield from _shape_misfits(entry)
    config, n, k = entry.config, entry.n or 1, entry.k_elements or 1
    name, split = str(config.get("kernelName")), config.get("splitK") or 0
    ck = _CK_TILE.match(name)
    if ck and ck[1] == "bpreshuffle":  # the others pad
        for axis, size, tile in (("N", n, int(ck[2])), ("K", k, int(ck[3]))):
            if size % tile:
                why = f"{axis}={size} is no multiple of its kernel's tile of {tile}"
                yield Remark(entry, "tile", f"{why}, and preshuffled weights cannot be padded")
    setting = f"splitK={split!r:.40}"
    if isinstance(split, str) or split != int(split) or not 0 <= split <= k:
        yield Remark(entry, "split-K", f"{setting} should be a whole number from 0 to K={k}")
    elif split and re.search("(I|fp)8gemm", name):  # these count splits; the rest take a logarithm
        run = _ceil_div(k, int(split) * _ASSEMBLY_TILE_K[8]) * _ASSEMBLY_TILE_K[8]
        if (made := _ceil_div(k, run)) != split:
            why = f"{setting} is refused: in runs of {run}, K={k} makes {made} splits"
            yield Remark(entry, "split-K", why)
    elif split and _takes_a_logarithm(entry):
        if split >= k.bit_length() or ("f4gemm" in name and k % 2**split):
            yield Remark(
                entry, "split-K", f"{setting} is a logarithm, and 2^{split} does not divide K={k}"
            )
        else:
            tile = int(ck[3]) if ck else _ASSEMBLY_TILE_K[4] if "f4gemm" in name else 64
            yield from _split_misfits(entry, setting, 2 ** int(split), tile)


def _takes_a_logarithm(entry: Entry) -> bool:
    """Other libraries have splits of their own, and the preshuffled block-scale CK ignores it."""
    ours = entry.config.get("libtype") in (None, "ck", "cktile", "asm") and entry.bits != 16
    return ours and not re.search("blockscale_bpreshuffle|^asm_", entry.family)


def bucket_misfits(entry: Entry, ms: Sequence[int]) -> Iterator[Remark]:
    """`ms` span the M that the bucket serves."""
    yield from _shape_misfits(entry)
    config = entry.config
    if not config:
        yield Remark(entry, "tile", "the bucket has no settings")
    sizes: dict[str, int] = {}
    for name, value in config.items():
        tile = re.fullmatch("BLOCK_(?:SIZE_)?([MNK])", name)
        if not tile and name not in ("NUM_KSPLIT", "GROUP_SIZE_M", "num_warps"):
            continue
        kind = "split-K" if name == "NUM_KSPLIT" else "tile"
        if type(value) is not int or value < 1:
            yield Remark(entry, kind, f"{name}={value!r:.40} should be a whole number from 1 up")
        elif (tile or name == "num_warps") and value.bit_count() != 1:
            yield Remark(entry, kind, f"{name}={value} should be a power of two for Triton")
        else:
            sizes[tile[1] if tile else name] = value
    for axis, size in (("N", entry.n), ("K", entry.k_elements)):
        if size and sizes.get(axis, 1) >= 2 * max(size, 16):
            why = f"a tile of {sizes[axis]} is twice {axis}={size} or more; aiter masks it"
            yield Remark(entry, "tile", why, masked=True)
    if "K" in sizes:
        splits = sizes.get("NUM_KSPLIT", 1)
        yield from _split_misfits(entry, f"NUM_KSPLIT={splits}", splits, sizes["K"])
    for why in _refusals(entry.family, sizes, ms):
        yield Remark(entry, "tile", why)


def _refusals(family: str, tiles: dict[str, int], ms: Sequence[int]) -> Iterator[str]:
    """What particular kernels assert, or cannot compile."""
    if family.startswith("gemm_a8w8_blockscale") and tiles.get("K", _BLOCK_SCALE) != _BLOCK_SCALE:
        yield f"BLOCK_SIZE_K={tiles['K']} should be the scale group, {_BLOCK_SCALE}"
    if family == "gemm_afp4wfp4_preshuffled":
        if tiles.get("K", _SHUFFLED_SCALES) < _SHUFFLED_SCALES:
            yield f"BLOCK_SIZE_K={tiles['K']} is below the scales' run of {_SHUFFLED_SCALES}"
        for m in [m for m in ms if "M" in tiles and (m < 32) != (tiles["M"] < 32)][:1]:
            yield (
                f"BLOCK_SIZE_M={tiles['M']} serves M={m}, but both should lie on one side of 32, "
                "from which scales are shuffled"
            )
