"""vLLM's tests of its causal convolution, and Flash Linear Attention's of its gated delta rule."""

from itertools import product

import torch
import torch.nn.functional as F
from scoring.upstream.bench import close, integers

from targets import convolutions, delta_rules

_CHUNKED = (  # the starts of the sequences, D, and the share of the gates that are 0
    ((0, 15), 60, 0),
    ((0, 256, 500, 1000), 64, 0),
    ((0, 256, 500, 1000), 64, 0.5),
    ((0, 15, 100, 300, 1200, 2000), 100, 0),
)


def _convolve(bench, x, taps, starts, live, has_state, bias=True, **options):
    """Returns the states that it leaves, those that are due, and the slots that it used."""
    channels = x.shape[1]
    weight, bias = x.new_empty(channels, taps).normal_(), x[0].clone().normal_() if bias else None
    states = x.new_empty(10 * live, taps - 1, channels).normal_().mT
    slots = (torch.randperm(len(states) - 1)[:live] + 1).int()
    batch = starts, F.pad(slots, (0, len(has_state) - live), value=bench.contract.padding_slot)
    due_states, rows = states.clone(), slice(int(starts[live]))
    due = convolutions.convolved(x, weight, bias, due_states, *batch, has_state, **options)
    out = bench.target(x, weight, bias, states, *batch, has_state, **options)
    close(out[rows], due[rows], 1e-2, 5e-2)
    return states[1:], due_states[1:], slots - 1


def causal_conv(bench):
    """Three decodes or drafts, and then prefills. The states have their channels innermost."""
    updates = product((2064, 4096), (3, 4), (1, 3), (3, 8), (False, True), bench.both_ways("silu"))
    for channels, taps, length, count, bias, options in updates:
        x = torch.randn(count * length, channels, dtype=torch.bfloat16)
        starts, has_state = torch.arange(count + 1).int() * length, torch.ones(count).bool()
        states, due, _ = _convolve(bench, x, taps, starts, 3, has_state, bias, **options)
        assert torch.equal(states, due), "states differ"
    for channels, live, padding in product((64, 4096), (4, 10), (0, 3)):
        for tokens, _ in bench.shapes((249, 4096), (channels,)):
            x = torch.randn(tokens, channels + 4160, dtype=torch.bfloat16)[:, 4096:-64]
            cuts = torch.randperm(tokens - 1)[: live + padding - 1].sort().values + 1
            starts = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=tokens).int()
            has_state = integers(2, (live + padding,)).bool()
            states, due, slots = _convolve(bench, x, 4, starts, live, has_state)
            close(states[slots], due[slots], 1e-2, 5e-2)


def gated_delta(bench):
    """It has no pool, so the slots are in order. It compares root mean squares."""
    for starts, size, ungated in _CHUNKED:
        q, k, v = torch.randn(3, starts[-1], 4, size)
        q, k, v = q.half(), (F.normalize(k, dim=-1) * (1 - 2**-10)).half(), v.half()
        g = F.logsigmoid(torch.rand(v.shape[:2])) * (torch.rand(v.shape[:2]) > ungated)
        tokens = q, k, v, g, torch.rand(g.shape).sigmoid()
        states = torch.randn(len(starts), 4, size, size)
        rest = torch.tensor(starts).int(), torch.arange(1, len(starts)).int(), size**-0.5
        due_states = states.clone()
        due = delta_rules.reference(*tokens, due_states, *rest)
        out = bench.target(*tokens, states, *rest)
        for got, right in ((out.float(), due.float()), (states[1:], due_states[1:])):
            assert (got - right).norm() < 0.005 * right.norm(), "values differ"
