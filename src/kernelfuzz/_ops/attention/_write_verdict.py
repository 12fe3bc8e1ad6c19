"""The verdict of `cache_write`, which speaks of tokens and slots, with its picture and script."""

from kernelfuzz._core.case import Args, bits, first_index
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.evidence import EXPECTED
from kernelfuzz._core.picture import MOST_COLUMNS, MOST_ROWS, Mark, Picture
from kernelfuzz._core.values import preview
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz.oracles import cache_write as oracle
from kernelfuzz.oracles.cache_write import WriteContract, Written

_MOST_SEARCHED = 2**22  # elements of the tokens, among which a finding seeks what a slot holds


def _first_wrong(args: Args, outputs: Outputs, contract: WriteContract) -> Written | None:
    caches = (oracle.written(n, args, outputs[f"{n}_cache"], contract) for n in ("k", "v"))
    return next((cache for cache in caches if cache.wrong.any() or cache.stray.any()), None)


def judge(args: Args, outputs: Outputs, contract: WriteContract) -> None:
    if cache := _first_wrong(args, outputs, contract):
        raise _wrong_token(args, cache) if cache.wrong.any() else _stray_write(args, cache)


def _place(args: Args, slot: int) -> tuple[str, dict[str, list[int]]]:
    block, position = divmod(slot, args["k_cache"].shape[1])
    return f"slot {slot} (block {block}, position {position})", {"blocks": [block], "P": [position]}


def _source(args: Args, cache: Written, slot: int, head: int) -> tuple[str, int, int] | None:
    """The one tensor, token and head whose values this head of a slot holds, if there is one."""
    found = []
    for name in ("k", "v") if args["k"].numel() <= _MOST_SEARCHED else ():
        ends = oracle.stored(args[name], args.get(f"{name}_scale"))
        same = oracle.holds(cache.after[slot, head], *ends).all(-1)
        found += [(name, token, its_head) for token, its_head in same.nonzero()[:2].tolist()]
    return found[0] if len(found) == 1 else None


def _wrong_token(args: Args, cache: Written) -> Failure:
    number, head, column = first_index(cache.wrong)
    name, token, slot = cache.name, int(cache.tokens[number]), int(cache.slots[number])
    place, at = _place(args, slot)
    held, low, high = cache.after[slot, head], cache.low[number, head], cache.high[number, head]
    got, least, most = (float(values[column]) for values in (held, low, high))
    due = f"{least:.9g}" if least == most else f"{least:.9g} or {most:.9g}"
    message = (
        f"token {token} goes to {place} of {name}_cache, where element {column} of head {head} "
        f"is {got:.9g}, but should be {due}"
    )
    untouched = bits(cache.after[slot]) == bits(cache.before[slot])
    cause = "stores a wrong value"
    if untouched[cache.wrong[number]].all():
        cause, message = "does not store all of a token", f"{message}; it is as it was"
    elif source := _source(args, cache, slot, head):
        message += "; that head holds {}[{}, {}]".format(*source)
    if cache.stray.any():
        message += f"; {_place(args, first_index(cache.stray)[0])[0]} changed, and should not"
    focus = [[column, column - 1, column + 1]]
    label = f"{name}_cache after at {[*at['blocks'], *at['P'], head]}"
    return Failure(
        "wrong",
        cause,
        f"{message} ({int(cache.wrong.flatten(1).any(1).sum())} of {len(cache.tokens)} tokens)",
        row=token,
        traits=["fp8"] * (held.dtype == oracle.E4M3),
        at=at | {"G": [head], "D": [column]},
        evidence={label: preview(held, focus, True), EXPECTED: preview(low, focus, True)},
    )


def _stray_write(args: Args, cache: Written) -> Failure:
    (slot,) = first_index(cache.stray)
    head, column = first_index(bits(cache.after[slot]) != bits(cache.before[slot]))
    now, was = (float(values[slot, head, column]) for values in (cache.after, cache.before))
    (place, at), token = _place(args, slot), None
    message = (
        f"no token goes to {place} of {cache.name}_cache, but element {column} of head {head} "
        f"went from {was:.9g} to {now:.9g}"
    )
    if source := _source(args, cache, slot, head):
        name, token, its_head = source
        its_slot = int(args["slots"][token])
        message += f"; that head holds {name}[{token}, {its_head}], whose slot is {its_slot}"
    message += f" ({int(cache.stray.sum())} such slots)"
    at |= {"G": [head], "D": [column]}
    return Failure("wrong", "changes a slot that no token goes to", message, row=token, at=at)


def picture(args: Args, outputs: Outputs, contract: WriteContract) -> Picture | None:
    """The blocks and positions around the first slot that is wrong."""
    if (cache := _first_wrong(args, outputs, contract)) is None:
        return None
    blocks, block_size = args["k_cache"].shape[:2]
    owners = dict(zip(cache.slots.tolist(), cache.tokens.tolist(), strict=True))
    spoiled = cache.slots[cache.wrong.flatten(1).any(1)].tolist()
    strays = cache.stray.nonzero().flatten().tolist()
    faults = dict.fromkeys([*spoiled, *strays])

    def shown(first: list[int], count: int, most: int) -> list[int]:
        around = range(max(first[0] - most // 2, 0), min(first[0] + most, count))
        return sorted([*dict.fromkeys([*first[: most // 2], *around])][:most])

    def cell(slot: int) -> Mark:
        if slot not in owners:
            return Mark("bad" if slot in faults else "plain", "", f"slot {slot} has no token")
        text = f"token {owners[slot]} goes to slot {slot}"
        return Mark("missing" if slot in faults else "good", str(owners[slot]), text)

    firsts = [*spoiled[:1], *strays[:1], *faults]
    rows = shown([slot // block_size for slot in firsts], blocks, MOST_ROWS)
    columns = shown([slot % block_size for slot in firsts], block_size, MOST_COLUMNS)
    return Picture(
        f"The slots of {cache.name}_cache, a block to a row, each with the token that goes there.",
        {
            "good": "holds its token",
            "plain": "unchanged",
            "missing": "does not hold its token",
            "bad": "changed, but should not",
        },
        cells=[[cell(block * block_size + position) for position in columns] for block in rows],
        rows=[str(block) for block in rows],
        columns=[str(position) for position in columns],
    )


_COPIED = """\
    right = bits(held[slots[live]]) == bits(tokens[live])"""
_QUANTISED = """\
    # Near a midpoint, FP8 may round either way.
    exact = tokens[live].double() / {{"k_cache": k_scale, "v_cache": v_scale}}[name]
    ends = (exact + error * exact.abs() for error in (-{error}, {error}))
    low, high = (end.clamp(-448, 448).to(held.dtype).float() for end in ends)
    right = (held.float()[slots[live]] >= low) & (held.float()[slots[live]] <= high)"""
_SCRIPT = """\

def bits(values):
    return values.view(torch.int8 if values.itemsize == 1 else torch.int16)


live = slots > {padding}
for name, tokens in (("k_cache", k), ("v_cache", v)):
    held, old = after[name].flatten(0, 1), before[name].flatten(0, 1)
{compare}
    wrong = slots[live][~right.flatten(1).all(1)].tolist()
    assert not wrong, f"the slots {{wrong}} of {{name}} do not hold their tokens"
    changed = (bits(held) != bits(old)).flatten(1).any(1).index_fill(0, slots[live], False)
    stray = changed.nonzero().flatten().tolist()
    assert not stray, f"the slots {{stray}} of {{name}} changed, but no token goes there"
"""


def script(args: Args, contract: WriteContract) -> str:
    error = oracle.quotient_error(args["k"].dtype)
    compare = _QUANTISED.format(error=error) if "k_scale" in args else _COPIED
    return _SCRIPT.format(padding=contract.padding_slot, compare=compare)


VERDICT = Verdict(judge, script=script, picture=picture)
