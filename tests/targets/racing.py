"""Sums of columns, with a program for each row. All are right if the programs run in order."""

import torch
import triton
import triton.language as tl

import kernelfuzz
from kernelfuzz import roles, tensor


def reference(x):
    return x.sum(0)


SUMS = kernelfuzz.operation(
    "column_sums",
    arguments={"x": tensor("R", "C")},
    outputs={"out": tensor("C")},
    reference=reference,
    tolerance="derived",
)
_TERMS = {"sizes": {"R": range(1, 41), "C": range(1, 17)}}


def _launching(kernel, fill=torch.zeros, **terms):
    @kernelfuzz.target(SUMS, **_TERMS, **terms)
    def launch(x):
        rows, width = x.shape
        out, scratch = x.new_zeros(16), fill(rows + 1, 16, device=x.device)
        flags = torch.zeros(rows + 1, dtype=torch.int32, device=x.device)
        kernel[(rows,)](x.contiguous(), out, scratch, flags, width)
        return out[:width]

    return launch


@triton.jit
def _row(x, width):
    lanes = tl.arange(0, 16)
    return tl.load(x + tl.program_id(0) * width + lanes, lanes < width, other=0.0), lanes


@triton.jit
def _sum_partials(out, scratch, lanes):
    total = tl.zeros((16,), tl.float32)
    for row in range(tl.num_programs(0)):
        total += tl.load(scratch + row * 16 + lanes, cache_modifier=".cg")
    tl.store(out + lanes, total)


@triton.jit
def _loses_updates(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    total = tl.load(out + lanes) + row
    tl.store(out + lanes, total)


@triton.jit
def _unlocks_too_early(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    while tl.atomic_cas(flags, 0, 1) == 1:
        pass
    total = tl.load(out + lanes) + row
    tl.atomic_xchg(flags, 0)
    tl.store(out + lanes, total)


@triton.jit
def _locks(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    while tl.atomic_cas(flags, 0, 1) == 1:
        pass
    tl.store(out + lanes, tl.load(out + lanes) + row)
    tl.debug_barrier()
    tl.atomic_xchg(flags, 0)


@triton.jit
def _adds_atomically(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    tl.atomic_add(out + lanes, row)


@triton.jit
def _clears_in_the_first_program(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    if tl.program_id(0) == 0:
        tl.store(out + lanes, 0.0)
    tl.atomic_add(out + lanes, row)


@triton.jit
def _sums_in_the_last_program(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    tl.store(scratch + tl.program_id(0) * 16 + lanes, row)
    tl.debug_barrier()
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _sum_partials(out, scratch, lanes)


@triton.jit
def _sums_in_the_last_to_arrive(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    tl.store(scratch + tl.program_id(0) * 16 + lanes, row)
    tl.debug_barrier()
    if tl.atomic_add(flags, 1) == tl.num_programs(0) - 1:
        _sum_partials(out, scratch, lanes)


@triton.jit
def _waits_for_the_previous_program(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    while tl.load(flags, volatile=True) != tl.program_id(0):
        pass
    tl.store(out + lanes, tl.load(out + lanes, volatile=True) + row)
    tl.debug_barrier()
    tl.atomic_add(flags, 1)


@triton.jit
def _all_store_the_sum(x, out, scratch, flags, width):
    lanes = tl.arange(0, 16)
    total = tl.zeros((16,), tl.float32)
    for row in range(tl.num_programs(0)):
        total += tl.load(x + row * width + lanes, lanes < width, other=0.0)
    tl.store(out + lanes, total)


@triton.jit
def _shares_what_nobody_uses(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    tl.store(scratch + lanes, row)  # a dummy slot
    neighbour = tl.load(scratch + 16 + lanes)
    tl.store(scratch + 16 + lanes, row)
    tl.atomic_add(out + lanes, tl.where(lanes < 16, row, neighbour))


@triton.jit
def _stores_only_its_own_row(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    tl.store(out + lanes, row)


@triton.jit
def _takes_a_flag_for_set(x, out, scratch, flags, width):
    row, lanes = _row(x, width)
    if tl.load(scratch + tl.program_id(0) * 16) != 0:
        tl.atomic_add(out + lanes, row)


loses_updates = _launching(_loses_updates)
unlocks_too_early = _launching(_unlocks_too_early)
clears_in_the_first_program = _launching(_clears_in_the_first_program)
sums_in_the_last_program = _launching(_sums_in_the_last_program)
promises_the_same_bits = _launching(_adds_atomically, deterministic=True)
stores_only_its_own_row = _launching(_stores_only_its_own_row)
takes_a_flag_for_set = _launching(_takes_a_flag_for_set, torch.empty)

locks = _launching(_locks)
adds_atomically = _launching(_adds_atomically)
sums_in_the_last_to_arrive = _launching(
    _sums_in_the_last_to_arrive, torch.empty, deterministic=True
)
waits_for_the_previous_program = _launching(_waits_for_the_previous_program, deterministic=True)
all_store_the_sum = _launching(_all_store_the_sum, deterministic=True)
shares_what_nobody_uses = _launching(_shares_what_nobody_uses, torch.empty)


def store_reference(rows, cache, slots):
    cache[slots.long()] = rows


STORE = kernelfuzz.operation(
    "store_at_any_slot",
    arguments={
        "rows": tensor("T"),
        "cache": tensor("S", updated=True),
        "slots": tensor("T", role=roles.Index("S")),
    },
    outputs={},
    reference=store_reference,
    tolerance="derived",
)


@triton.jit
def _store(rows, cache, slots):
    tl.store(cache + tl.load(slots + tl.program_id(0)), tl.load(rows + tl.program_id(0)))


def pads_with_slot_zero(rows, cache, slots):
    _store[(len(rows),)](rows, cache, slots)
