"""The assertions of a sampler's reproducer."""

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.values import literal
from kernelfuzz.oracles import filters
from kernelfuzz.oracles import sample as oracle


def sample_script(args: Args, contract: oracle.SampleContract) -> str:
    right, logits = oracle.support(args, contract), args["logits"].float()
    lowest, surely = (
        logits.masked_fill(~mask, torch.inf).amin(1) for mask in (right.allowed, right.law.sure > 0)
    )
    law = right.law
    ranges = torch.stack(law.bounds(law.sure, law.optional, right.allowed), 1)
    ranges = ranges if ranges.numel() <= 2**12 else ranges[:0]
    vectors = [name for name in ("k", "p", "temperature", "min_p") if args.get(name) is not None]
    changes = "".join(f", {name}={name}.repeat(copies)" for name in vectors)
    if "row_seeds" in args:
        changes += ", row_seeds=(seed + i) * copies * B + torch.arange(copies * B, device=device)"
    if "uniforms" in args:
        changes += ", uniforms=torch.rand(copies * B, device=device).double()"
    scaled = "x.double() / temperature[row]" if "temperature" in args else "x.double()"
    return f"""\
# By float64 arithmetic: the lowest logit that may be drawn, and the lowest that has to be.
lowest = {literal(lowest.float())}
surely = {literal(surely)}
# The least and the greatest probability of each token, if the case is small.
ranges = torch.tensor({literal(ranges.float())}, device=device)
B, V = logits.shape
assert 0 <= out.min() and out.max() < V, f"draws tokens {{out.min()}} to {{out.max()}}"
filtered = logits.gather(1, out[:, None].long())[:, 0] < torch.tensor(lowest, device=device)
assert not filtered.any(), f"draws a filtered token in rows {{filtered.nonzero().flatten()}}"
for copies in (1, max(2, min(2**15 // B, 2 ** (26 if device == "cuda" else 20) // (B * V)))):
    draws = torch.stack(
        [call(logits=logits.repeat(copies, 1){changes}, seed=seed + i) for i in range(64)]
    ).view(64, copies, B).long()
    assert 0 <= draws.min() and draws.max() < V, f"draws tokens {{draws.min()}} to {{draws.max()}}"
    for row in {filters.healthy(logits)[0].flatten().nonzero().flatten()[:64].tolist()}:
        x, drawn = logits[row], draws[..., row]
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


CHAIN_SCRIPT = """\
B, n, V = draft_probs.shape
broken = (out[:, 0] < 0) | ((out < -1) | (out >= V)).any(1)
chance = target_probs.gather(2, out.clamp(0, V - 1)[..., None].long())[..., 0]
broken |= ((out >= 0) & (chance == 0)).any(1)
assert not broken.any(), f"rows {broken.nonzero().flatten().tolist()} give {out[broken].tolist()}"


def check_redraws(drafts, targets, out):
    gains = targets[:, :-1].double() - drafts
    tokens = out[:, :-1].clamp(0, V - 1)[..., None].long()
    lost = (gains + 4e-5 * targets[:, :-1]).gather(2, tokens)[..., 0] < 0
    lost &= (out[:, :-1] >= 0) & (out[:, 1:] < 0) & (gains.relu().sum(2) > 1e-4)
    assert not lost.any(), f"redraws a token that has no residual: {out[lost.any(1)][0]}"


check_redraws(draft_probs, target_probs, out)
copies = max(1, min(2**15 // B, 2**22 // target_probs.numel()))
drafts, targets = draft_probs.repeat(copies, 1, 1), target_probs.repeat(copies, 1, 1)
outs, due, refused = [], 0, 0
for i in range(64):
    torch.manual_seed(2**31 + i)
    ids = torch.multinomial(drafts.view(-1, V), 1).view(-1, n).int()
    outs.append(call(draft_probs=drafts, draft_ids=ids, target_probs=targets, seed=seed + i))
    assert ((outs[-1][:, :-1] == ids) | (outs[-1][:, 1:] == -1)).all(), "goes on after a rejection"
    check_redraws(drafts, targets, outs[-1])
    gain = (targets[:, :-1] - drafts).gather(2, ids[..., None].long())[..., 0]
    sure = (gain >= 0) & (outs[-1][:, :-1] >= 0)
    due, refused = due + sure.sum(), refused + (sure & (outs[-1][:, 1:] < 0)).sum()
assert refused <= 10 + due * 1e-4, f"rejects {refused} of {due} drafts that have to pass"
outs = torch.stack(outs).view(-1, B, n + 1).long()
assert outs[..., 0].min() >= 0 and outs.min() >= -1 and outs.max() < V, "a token is out of range"
for row in range(min(B, 64)):
    for step in range(n + 1):
        emitted, rate = outs[:, row, step], target_probs[row, step].double()
        seen = emitted[emitted >= 0].bincount(minlength=V)
        assert not seen[rate == 0].any(), f"row {row}, step {step}: an impossible token"
        due = rate * seen.sum()
        assert ((seen - due).abs() <= 7 * due.sqrt() + 20).all(), f"step {step}: {seen} for {due}"
        if step < n:
            passed = (outs[:, row, step + 1] >= 0).sum()
            due = torch.minimum(rate, draft_probs[row, step]).sum() * seen.sum()
            assert (passed - due).abs() <= 7 * due.sqrt() + 20, f"{passed} drafts pass, not {due}"
"""
