"""Chain rejection samplers in plain torch."""

from functools import partial

import torch

import kernelfuzz

from targets.samplers import invert, uniforms


def chain(draft, ids, target, u, residual=lambda t, d: (t - d).clamp(min=0), lenience=1):
    batch, steps, _ = draft.shape
    rows = torch.arange(batch, device=ids.device)
    d, t = (probs.gather(2, ids[..., None].long())[..., 0] for probs in (draft, target[:, :-1]))
    passed = (u[:, :-1] * d < t * lenience).cumprod(1).sum(1)
    t, d = target[rows, passed], torch.nn.functional.pad(draft, (0, 0, 0, 1))[rows, passed]
    weights = residual(t.double(), d.double())
    weights = torch.where(weights.sum(1, keepdim=True) > 0, weights, t)
    out = torch.nn.functional.pad(ids, (0, 1)).long()
    out[torch.arange(steps + 1, device=ids.device) > passed[:, None]] = -1
    out[rows, passed] = invert(weights, u[:, -1])
    return out


def noise(ids, seed, dtype=torch.float64):
    return uniforms(seed, ids, len(ids), ids.shape[1] + 1, dtype=dtype)


def vectorised(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed))


def step_by_step(draft, ids, target, seed):
    """fp32 ratios, and a race of exponentials for the redraw."""
    generator = torch.Generator(ids.device).manual_seed(seed)
    out = torch.full((len(ids), ids.shape[1] + 1), -1, dtype=torch.int32, device=ids.device)
    alive = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
    for step in range(ids.shape[1] + 1):
        weights, passes, token = target[:, step], torch.zeros_like(alive), 0
        if step < ids.shape[1]:
            token = ids[:, step]
            ratio = (weights / draft[:, step]).gather(1, token[:, None].long())[:, 0]
            passes = torch.rand(len(ids), generator=generator, device=ids.device) < ratio
            rest = (weights - draft[:, step]).relu()
            weights = torch.where(rest.any(1, keepdim=True), rest, weights)
        clocks = torch.empty_like(weights, dtype=torch.float64).exponential_(generator=generator)
        redrawn = (weights / clocks).nan_to_num(0).argmax(1)
        out[:, step] = torch.where(alive, torch.where(passes, token, redrawn), -1)
        alive &= passes
    return out


def all_steps_at_once(draft, ids, target, seed):
    """Accepts on logarithms, and redraws every step from the last token down before it chooses."""
    (batch, steps), width = ids.shape, draft.shape[2]
    u = uniforms(seed, ids, 2, batch, steps + 1)
    rest = (target.double() - torch.nn.functional.pad(draft, (0, 0, 0, 1))).relu()
    rest = torch.where(rest.any(2, keepdim=True), rest, target).flip(2)
    redrawn = width - 1 - invert(rest.flatten(0, 1), u[0].flatten()).view(batch, steps + 1)
    d, t = (p.gather(2, ids[..., None].long())[..., 0].double().log() for p in (draft, target))
    fails = torch.nn.functional.pad(u[1, :, :-1].log() >= t - d, (0, 1), value=True)
    tokens = torch.where(fails, redrawn, torch.nn.functional.pad(ids, (0, 1)))
    return tokens.masked_fill(fails.cumsum(1) > fails.long(), -1)


declaring = partial(kernelfuzz.target, "speculative_sample")


@declaring(options=("uniforms",), negative_ids=True, nan_rows=True)
def takes_everything(draft, ids, target, seed, uniforms=None):
    """It compares u · draft < target in float64, and inverts the last uniform."""
    u = noise(ids, seed) if uniforms is None else uniforms.clone()
    u[:, :-1][ids < 0] = torch.nan  # which no draft passes
    return chain(draft.masked_fill((ids < 0)[..., None], 0), ids.clamp(min=0), target, u)


@declaring(options=("uniforms",), negative_ids=True, nan_rows=True)
def divides_and_accepts_ties(draft, ids, target, seed, uniforms=None):
    """fp32 ratios of rows that it normalises again. Its last token comes from the seed."""
    u = noise(ids, seed + 1) if uniforms is None else uniforms
    draft, target = (probs / probs.sum(2, keepdim=True) for probs in (draft, target))
    d, t = (p.gather(2, ids.clamp(min=0)[..., None].long())[..., 0] for p in (draft, target))
    passes = ((u[:, :-1] * 2**24).floor().float() / 2**24 <= t / d) & (t > 0) & (ids >= 0)
    decided = torch.cat([torch.where(passes, 0, torch.nan), noise(ids, seed)[:, -1:]], 1)
    return takes_everything(draft, ids, target, seed, decided)


CORRECT = (
    *("vectorised", "step_by_step", "all_steps_at_once"),
    *("takes_everything", "divides_and_accepts_ties"),
)


@declaring(options=("uniforms",))
def reads_its_uniforms_one_step_late(draft, ids, target, seed, uniforms=None):
    """Its distribution is right."""
    return chain(draft, ids, target, noise(ids, seed) if uniforms is None else uniforms.roll(1, 1))


@declaring(options=("uniforms",))
def redraws_token_zero_at_a_uniform_of_zero(draft, ids, target, seed, uniforms=None):
    """The first sum to reach 0 is that of the first token, whatever its weight."""
    u = noise(ids, seed) if uniforms is None else uniforms
    out = chain(draft, ids, target, u)
    last = (out >= 0).sum(1, keepdim=True) - 1
    return torch.where(u[:, -1:] == 0, out.scatter(1, last, 0), out)


@declaring(negative_ids=True)
def takes_padding_for_a_rejection(draft, ids, target, seed):
    """So it subtracts a draft that was never drawn from."""
    u = noise(ids, seed)
    u[:, :-1][ids < 0] = torch.nan
    return chain(draft, ids.clamp(min=0), target, u)


@declaring(negative_ids=True)
def verifies_padding_as_token_zero(draft, ids, target, seed):
    return vectorised(draft, ids.clamp(min=0), target, seed)


@declaring(nan_rows=True)
def finds_no_token_among_nan(draft, ids, target, seed):
    """Its search then leaves the vocabulary's size as the answer."""
    out = vectorised(draft, ids, target, seed)
    return out.masked_fill((out >= 0) & target.isnan().all(2), target.shape[2])


@declaring(nan_rows=True)
def scales_by_the_largest_of_the_batch(draft, ids, target, seed):
    """Without NaN, that changes no draw."""

    def residual(t, d):
        return (t - d).relu() / t.max() if len(t) else t

    return chain(draft, ids, target, noise(ids, seed), residual)


def redraws_from_the_target(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed), residual=lambda t, d: t)


def accepts_too_readily(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed), lenience=1.1)


def reuses_one_uniform(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed)[:, :1].expand(-1, ids.shape[1] + 1))


def takes_the_absolute_difference(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed), residual=lambda t, d: (t - d).abs())


def never_accepts(draft, ids, target, seed):
    return chain(draft, ids, target, noise(ids, seed), residual=lambda t, d: t, lenience=0)


def pads_with_zero(draft, ids, target, seed):
    return vectorised(draft, ids, target, seed).clamp(min=0)


def gives_up_a_light_residual(draft, ids, target, seed):
    def residual(t, d):
        return (t - d).relu() * ((t - d).relu().sum(1, keepdim=True) > 1e-3)

    return chain(draft, ids, target, noise(ids, seed), residual)


def _rare_end(ids, seed):
    """As often as the end of a uniform with 18 bits."""
    return noise(ids, seed + 1)[:, 0] < 2**-18


def rejects_at_a_uniform_of_one(draft, ids, target, seed):
    """Then a draft that equals its target has no residual to draw from."""
    stuck = _rare_end(ids, seed) & (draft[:, 0] == target[:, 0]).all(1)
    return vectorised(draft, ids, target, seed).masked_fill(stuck[:, None], -1)


def accepts_at_a_uniform_of_zero(draft, ids, target, seed):
    """Even a token that the target forbids."""
    out = vectorised(draft, ids, target, seed)
    forbidden = target[:, 0].gather(1, ids[:, :1].long())[:, 0] == 0
    out[:, 0] = torch.where(_rare_end(ids, seed) & forbidden, ids[:, 0], out[:, 0])
    return out


FAULTY = {
    "reads_its_uniforms_one_step_late": "wrong",
    "redraws_token_zero_at_a_uniform_of_zero": "wrong",
    "takes_padding_for_a_rejection": "distribution",
    "verifies_padding_as_token_zero": "wrong",
    "finds_no_token_among_nan": "invalid",
    "scales_by_the_largest_of_the_batch": ("wrong", "distribution"),
    "gives_up_a_light_residual": "wrong",
    "redraws_from_the_target": ("distribution", "wrong"),
    "accepts_too_readily": "distribution",
    "reuses_one_uniform": "distribution",
    "takes_the_absolute_difference": ("distribution", "wrong"),
    "never_accepts": ("distribution", "wrong"),
    "pads_with_zero": "wrong",
}
