"""The assertions of a sampler's reproducer."""

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.values import literal
from kernelfuzz.oracles import filters
from kernelfuzz.oracles import sample as oracle
from kernelfuzz.oracles._chains import RATIO_ERROR
from kernelfuzz.oracles.speculative_sample import ChainContract

_VECTORS = ("k", "p", "temperature", "min_p", "indices")


def sample_script(args: Args, contract: oracle.SampleContract) -> str:
    right, logits = oracle.support(args, contract), oracle.by_output(args)["logits"].float()
    lowest, surely = (
        logits.masked_fill(~mask, torch.inf).amin(1) for mask in (right.allowed, right.law.sure > 0)
    )
    law = right.law
    ranges = torch.stack(law.bounds(law.sure, law.optional, right.allowed), 1)
    ranges = ranges if ranges.numel() <= 2**12 else ranges[:0]
    vectors = [name for name in _VECTORS if args.get(name) is not None]
    changes = "".join(f", {name}={name}.repeat(copies)" for name in vectors)
    for name in args.keys() & {"row_seeds", "output_seeds"}:
        changes += f", {name}=(seed + i) * copies * B + torch.arange(copies * B, device=device)"
    if "uniforms" in args:
        changes += ", uniforms=torch.rand(copies * B, device=device).double()"
    rows, source = "logits", "row"
    if "indices" in args:
        rows, source = "logits[indices.long()]  # a row for each output", "indices[row]"
    scaled = f"x.double() / temperature[{source}]" if "temperature" in args else "x.double()"
    return f"""\
# By float64 arithmetic: the lowest logit that may be drawn, and the lowest that has to be.
lowest = {literal(lowest.float())}
surely = {literal(surely)}
# The least and the greatest probability of each token, if the case is small.
ranges = torch.tensor({literal(ranges.float())}, device=device)
rows = {rows}
B, V = rows.shape
assert out.shape == (B,), f"gives {{len(out)}} tokens, not {{B}}"
assert 0 <= out.min() and out.max() < V, f"draws tokens {{out.min()}} to {{out.max()}}"
filtered = rows.gather(1, out[:, None].long())[:, 0] < torch.tensor(lowest, device=device)
assert not filtered.any(), f"draws a filtered token in rows {{filtered.nonzero().flatten()}}"
for copies in (1, max(2, min(2**15 // B, 2 ** (26 if device == "cuda" else 20) // (B * V)))):
    draws = torch.stack(
        [call(logits=logits.repeat(copies, 1){changes}, seed=seed + i) for i in range(64)]
    ).view(64, copies, B).long()
    assert 0 <= draws.min() and draws.max() < V, f"draws tokens {{draws.min()}} to {{draws.max()}}"
    for row in {filters.healthy(logits)[0].flatten().nonzero().flatten()[:64].tolist()}:
        x, drawn = rows[row], draws[..., row]
        assert x[drawn].min() >= lowest[row], f"row {{row}} draws a logit of {{x[drawn].min()}}"
        if len(ranges):
            seen, (low, high) = drawn.flatten().bincount(minlength=V), ranges[row] * drawn.numel()
            off = (seen < low - 7 * low.sqrt() - 20) | (seen > high + 7 * high.sqrt() + 20)
            assert not off.any(), f"row {{row}}: counts {{seen}}, not from {{low}} to {{high}}"
        sure = x >= surely[row]
        probs, order = ({scaled})[sure].softmax(0).sort()
        counts = drawn.flatten().bincount(minlength=V)[sure][order]
        for rate, seen in ((probs, counts), (probs.cumsum(0), counts.cumsum(0))):
            due = rate * counts.sum()
            assert ((seen - due).abs() <= 7 * due.sqrt() + 20).all(), f"{{seen}} for {{due}}"
        for one, other in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):
            both = sure[one] & sure[other]
            same, due = (both & (one == other)).sum(), both.sum() * (probs**2).sum()
            assert same <= due + 14 * due.sqrt() + 20, f"{{same}} equal neighbours for {{due}}"
"""


def chain_script(args: Args, contract: ChainContract) -> str:
    own = fresh = redraw = exact = ""
    if "uniforms" in args:
        own, fresh = ", uniforms", ", uniforms=u"
        redraw = "\n    u = torch.rand(copies * B, n + 1, device=device).double()"
        exact = f"""
    ratio, u = chance.double() / drafted, uniforms.view(-1, B, n + 1)[..., :-1]
    margin = {RATIO_ERROR:g} * ratio + 2.0**{1 - contract.noise_bits}
    decided = reached & (torch.minimum(drafted, chance) >= 2.0**-125)
    forbid(decided & ~accepted & (u < ratio - margin), "rejects a draft that its uniform accepts")
    forbid(decided & accepted & (u > ratio + margin), "accepts a draft that its uniform rejects")"""
    return f"""\
B, n, V = draft_probs.shape
# A chain with NaN may give any ids in range, and a step that is padded with -1 has no draft.
sound = ~torch.cat([draft_probs, target_probs], 1).isnan().flatten(1).any(1)
padding = draft_ids < 0
drafts, targets = draft_probs.masked_fill(padding[..., None], 0), target_probs[:, :-1]
gains = targets.double() - drafts
spent = (gains + 4e-5 * targets < 0) & (gains.relu().sum(2, keepdim=True) > 1e-4)


def at(table, tokens):
    return table.gather(2, tokens.clamp(min=0).permute(1, 2, 0)).permute(2, 0, 1)


def check(out, ids{own}):
    # For any number of copies. It counts the drafts that have to pass, and those that did not.
    out, ids = out.long().view(-1, B, n + 1), ids.long().view(-1, B, n)

    def forbid(steps, what):
        wrong = steps.any(2) & sound
        assert not wrong.any(), f"{{what}}: {{out[wrong][0]}} for the drafts {{ids[wrong][0]}}"

    assert out.min() >= -1 and out.max() < V, f"emits tokens {{out.min()}} to {{out.max()}}"
    reached, accepted = out[..., :-1] >= 0, out[..., 1:] >= 0
    drafted, chance = at(drafts, ids), at(targets, ids)
    forbid(~reached[..., :1] | (accepted & ~reached), "emits nothing where a token is due")
    forbid(accepted & (out[..., :-1] != ids), "goes on after a rejection")
    forbid((out >= 0) & (at(target_probs, out) == 0), "emits a token that the target never would")
    forbid(reached & ~accepted & at(spent, out[..., :-1]), "redraws without a residual"){exact}
    sure = reached & (chance >= drafted) & ~padding & sound[:, None]
    return torch.stack([sure.sum(), (sure & ~accepted).sum()])


check(out, draft_ids{own})
copies = max(1, min(2**15 // B, 2**22 // target_probs.numel()))
many_drafts, many_targets = draft_probs.repeat(copies, 1, 1), target_probs.repeat(copies, 1, 1)
outs, counts = [], 0
for i in range(64):
    torch.manual_seed(2**31 + i)
    ids = torch.multinomial(many_drafts.nan_to_num(1).view(-1, V), 1).view(-1, n).int()
    ids[padding.repeat(copies, 1)] = -1{redraw}
    outs.append(call(many_drafts, ids, many_targets, seed + i{fresh}))
    counts = counts + check(outs[-1], ids{fresh})
due, refused = counts.tolist()
assert refused <= 10 + due * 1e-4, f"rejects {{refused}} of {{due}} drafts that have to pass"
outs = torch.stack(outs).view(-1, B, n + 1).long()
for row in sound.nonzero().flatten()[:64].tolist():
    for step in range(n + 1):
        emitted, rate = outs[:, row, step], target_probs[row, step].double()
        seen = emitted[emitted >= 0].bincount(minlength=V)
        due = rate * seen.sum()
        assert ((seen - due).abs() <= 7 * due.sqrt() + 20).all(), f"{{seen}} for {{due}}"
        if step < n:
            passed = (outs[:, row, step + 1] >= 0).sum()
            due = torch.minimum(rate, drafts[row, step]).sum() * seen.sum()
            assert (passed - due).abs() <= 7 * due.sqrt() + 20, f"{{passed}} pass, not {{due}}"
"""
