"""`mqa_logits` over a paged cache, in which a block holds P·D values and then P fp32 scales."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import formats, mqa_logits
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS, check_ranges
from kernelfuzz.oracles._ranking import row_chunks
from kernelfuzz.oracles.formats import FP8

CHUNKS = (16, 32, 64, 128, 256)


@dataclass(frozen=True, kw_only=True)
class PagedContract(Contract):
    dtypes: Sequence[torch.dtype] = FP8[:1]
    accumulator_bits: int = TENSOR_CORE_BITS
    cleans: bool = False
    # Table entries past a context may be anything, not only the id of some poisoned block.
    wild_unused_ids: bool = False

    def excludes(self, args: Args) -> str | None:
        table = args["block_table"]
        if not self.wild_unused_ids and ((table < 0) | (table >= len(args["kv_cache"]))).any():
            return "the contract takes only valid block ids, also past a context"
        return None


def pack(codes: torch.Tensor, scales: torch.Tensor, preshuffled: bool) -> torch.Tensor:
    """[blocks, P, D] bytes and [blocks, P] fp32 give the cache."""
    values = formats.shuffle(codes) if preshuffled else codes
    blocks = torch.cat([values.flatten(1), scales.contiguous().view(torch.uint8)], 1)
    return blocks.view(*codes.shape[:2], 1, codes.shape[2] + 4)


def unpack(args: Args) -> tuple[torch.Tensor, torch.Tensor]:
    blocks, block_size, _, entry = args["kv_cache"].shape
    values, scales = (
        args["kv_cache"].flatten(1).split([block_size * (entry - 4), block_size * 4], 1)
    )
    codes = values.reshape(blocks, block_size, entry - 4)
    scales = scales.flatten().clone().view(torch.float32).view(blocks, block_size)
    return (formats.unshuffle(codes) if args.get("preshuffled") else codes), scales


def token_slots(table: torch.Tensor, block_size: int, length: int) -> torch.Tensor:
    """Where the first `length` positions of a table's rows lie among all blocks' tokens."""
    positions = torch.arange(length, device=table.device)
    return table[..., positions // block_size].long() * block_size + positions % block_size


def used_slots(
    table: torch.Tensor, lengths: torch.Tensor, blocks: int, block_size: int
) -> torch.Tensor:
    longest = int(lengths.max()) if len(lengths) else 0
    used = torch.zeros(blocks * block_size, dtype=torch.bool, device=table.device)
    live = torch.arange(longest, device=table.device) < lengths[:, None]
    used[token_slots(table, block_size, longest)[live]] = True
    return used.view(blocks, block_size)


def visible(args: Args) -> torch.Tensor:
    """[B·n, max_len]"""
    next_n, device = args["q"].shape[1], args["q"].device
    ends = args["context_lens"][:, None] + torch.arange(1 - next_n, 1, device=device)
    return torch.lt(torch.arange(args["max_len"], device=device), ends.reshape(-1, 1))


def check(args: Args) -> None:
    q, table, lengths, max_len = (args[n] for n in ("q", "block_table", "context_lens", "max_len"))
    blocks, block_size = args["kv_cache"].shape[:2]
    if 0 in (*q.shape[1:], block_size):
        raise SetupError("none of n, H, D and P can be 0")
    if max_len > table.shape[1] * block_size:
        raise SetupError(f"max_len should be from 1 to the table's {table.shape[1] * block_size}")
    if args.get("preshuffled") and (block_size % 16 or q.shape[3] % 16):
        raise SetupError("a preshuffled cache needs P and D to be multiples of 16")
    chunk = args.get("chunk")
    if chunk is not None and (chunk not in CHUNKS or (chunk % block_size and block_size % chunk)):
        raise SetupError(f"chunk should be one of {CHUNKS}, and divide P or be a multiple of it")
    codes, scales = unpack(args)
    used = used_slots(table, lengths, blocks, block_size)
    check_ranges("q", q.float())
    keys = codes.contiguous().view(q.dtype).float()
    expect_input("the cache's key", keys, ~keys.isnan() | ~used[..., None], "it is in use")
    mqa_logits.check_factors(args["weights"], scales, ~used)


def _alike(lengths: list[int], cost: int) -> Iterator[list[int]]:
    """Sequences of which none is twice as long as another, as many as fit in memory."""
    classes = defaultdict(list)
    for sequence, length in enumerate(lengths):
        if length:  # an empty context has no logits
            classes[length.bit_length()].append(sequence)
    for bits, members in classes.items():
        yield from (members[part] for part in row_chunks(len(members), cost << bits))


def ranges(args: Args, contract: PagedContract) -> Iterator[Range]:
    """Sequences are taken together, since a GPU would spend its time on launches for each."""
    q, lengths = formats.from_fp8(args["q"]), args["context_lens"].tolist()
    batch, next_n, heads, head_size = q.shape
    weights, dtype = args["weights"].double().reshape(batch, next_n, heads), args["q"].dtype
    codes, scales = (part.flatten(0, 1) for part in unpack(args))
    both = q.new_zeros(2, batch, next_n, args["max_len"])
    for members in _alike(lengths, 2 * next_n * (heads + head_size)):
        longest, at = max(lengths[s] for s in members), torch.tensor(members, device=q.device)
        slots = token_slots(args["block_table"][at], args["kv_cache"].shape[1], longest)
        live = torch.arange(longest, device=q.device) < args["context_lens"][at, None]
        slots = torch.where(live, slots, slots[:, :1])[:, None]  # an unused entry may be wild
        keys = formats.from_fp8(codes[slots].view(dtype))
        pair = mqa_logits.logits_and_bound(
            q[at], keys, scales[slots].double(), weights[at], dtype, contract.accumulator_bits
        )
        both[:, at, :, :longest] = torch.stack(pair) * live[:, None]
    logits, bound = both.flatten(1, 2)
    clean = contract.cleans or args.get("clean_logits", False)
    return mqa_logits.windowed(logits, bound, visible(args), clean)
