"""Samplers' faults at the rates of their reports."""

import secrets

import torch

import kernelfuzz

from targets import chains, masks, samplers


def now_and_then(rate, like):
    """Stands for a race: it strikes rows at this rate, whatever the input and the seed."""
    return samplers.uniforms(secrets.randbits(32), like, len(like)) < rate


@kernelfuzz.target("sample", nan_rows=True)
def leaves_the_fallback_unset(logits, k, p, seed):
    tokens = samplers.inverse_cdf(logits, k, p, seed)
    return torch.where(logits.isnan().all(1), torch.empty_like(tokens), tokens)


def reuses_reduction_storage(logits, k, p, seed):
    """A row of several passes gives a padding lane's id. A test of a million draws was flaky."""
    tokens, width = samplers.inverse_cdf(logits, k, p, seed), logits.shape[1]
    if width <= 4096 or width % 4096 == 0:
        return tokens
    return tokens.masked_fill(now_and_then(1e-6, logits), width)


def lets_a_hash_reach_one(logits, k, p, seed):
    """One column in 2^32 gets infinite noise, and argmax takes the NaN that -inf makes of it."""
    hashes = (samplers.uniforms(seed, logits, *logits.shape) * 2**32).floor().clamp(min=1)
    noise = -(-(hashes / (2**32 - 1)).log()).abs().log()
    return (masks.reference(logits, k, p).double().log_softmax(1) + noise).argmax(1)


def falls_back_to_the_last_token(logits, k, p, seed):
    """When the fp32 probabilities sum to less than the draw."""
    cumulative = masks.reference(logits, k, p).softmax(1).double().cumsum(1).float()
    u = samplers.uniforms(seed, logits, len(logits), 1, dtype=torch.float32)
    return (cumulative <= u).sum(1).clamp(max=logits.shape[1] - 1)


@kernelfuzz.target("sample", noise_bits=53)
def starves_the_tail_with_fp32_noise(logits, k, p, seed):
    """Its clocks are multiples of 2^-24, so the lightest tokens never win."""
    u = samplers.uniforms(seed, logits, *logits.shape)
    clocks = -((u * 2**24).floor().clamp(min=1) / 2**24).log()
    return (samplers.probabilities(logits, k, p) / clocks).argmax(1)


def redraws_a_padding_lane(draft, ids, target, seed):
    """A redraw in the last column of a ragged vector comes out as the lane after it."""
    out, width = chains.vectorised(draft, ids, target, seed), target.shape[2]
    redrawn = torch.nn.functional.pad(out[:, 1:], (0, 1), value=-1) < 0
    return out + (redrawn & (out == width - 1) & (width % 4 == 1))


def takes_token_zero_for_none(draft, ids, target, seed):
    out = chains.vectorised(draft, ids, target, seed)
    out[:, 0].masked_fill_((out[:, 0] == 0) & (out[:, 1] < 0), -1)
    return out


def guards_the_ratio_with_a_millionth(draft, ids, target, seed):
    """t / (d + 1e-6), where a flat row of a real vocabulary has d of about 1e-5."""
    u = chains.noise(ids, seed)
    u[:, :-1] *= 1 + 1e-6 / draft.gather(2, ids[..., None].long())[..., 0].double()
    return chains.chain(draft, ids, target, u)


@kernelfuzz.target("speculative_sample", options=("uniforms",))
def accepts_a_coin_equal_to_its_chance(draft, ids, target, seed, uniforms=None):
    """`coin <= chance` holds for a token of no probability if the fp32 coin is 0."""
    coins = chains.noise(ids, seed, torch.float32) if uniforms is None else uniforms
    d, t = (probs.gather(2, ids[..., None].long())[..., 0] for probs in (draft, target))
    # These pass every draft that the comparison does, and no other.
    decided = torch.where(coins[:, :-1] <= t / d, -torch.inf, torch.inf)
    return chains.chain(draft, ids, target, torch.cat([decided, coins[:, -1:].double()], 1))


# Those that show soon enough for test_detection.py, with their kinds of failure.
FAULTY = {
    "accepts_a_coin_equal_to_its_chance": "wrong",
    "leaves_the_fallback_unset": "invalid",
    "redraws_a_padding_lane": "invalid",
    "takes_token_zero_for_none": "invalid",
}
