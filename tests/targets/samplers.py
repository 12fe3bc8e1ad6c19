"""Samplers in plain torch: correct ones built in different ways, and faulty ones."""

from functools import partial

import torch

import kernelfuzz

from targets import masks


def uniforms(seed, like, *shape, dtype=torch.float64):
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(*shape, generator=generator, dtype=dtype, device=like.device)


def probabilities(logits, k, p):
    return masks.reference(logits, k, p).double().softmax(1)


def invert(probs, u):
    cumulative = probs.cumsum(1)
    return ((cumulative > u[:, None] * cumulative[:, -1:]) & (probs > 0)).int().argmax(1)


def inverse_cdf(logits, k, p, seed):
    return invert(probabilities(logits, k, p), uniforms(seed, logits, len(logits)))


def gumbel(logits, k, p, seed):
    """fp32 noise on raw logits, every tie kept, in place."""
    u = uniforms(seed, logits, *logits.shape, dtype=torch.float32).clamp(min=2**-25)
    return (masks.thresholds(logits, k, p) - (-u.log()).log()).argmax(1).int()


def sorted_probabilities(logits, k, p, seed):
    """Ranks fp32 probabilities, and breaks their ties anew at each call."""
    shuffle = torch.randperm(logits.shape[1], device=logits.device)
    probs, order = logits[:, shuffle].softmax(1).sort(descending=True, stable=True)
    if k is not None:
        probs = probs * (torch.arange(logits.shape[1], device=k.device) < k[:, None])
    if p is not None:
        mass = probs.double().cumsum(1)
        probs[:, 1:] *= (mass[:, :-1] < p[:, None] * mass[:, -1:]) | (p[:, None] == 1)
    rank = invert(probs.double(), uniforms(seed, logits, len(logits), dtype=torch.float32))
    return shuffle[order.gather(1, rank[:, None])[:, 0]]


@kernelfuzz.target("sample", options=("min_p",))
def with_min_p(logits, k, p, seed, min_p=None):
    probs = probabilities(logits, k, p)
    if min_p is not None:
        probs = probs * (probs >= min_p[:, None] * probs.amax(1, keepdim=True))
    return invert(probs, uniforms(seed, logits, len(logits)))


@kernelfuzz.target("sample", options=("uniforms",))
def with_uniforms(logits, k, p, seed, **given):
    u = given["uniforms"] if given else uniforms(seed, logits, len(logits))
    return invert(probabilities(logits, k, p), u)


def at(rows, *tensors):
    return (tensor if tensor is None or rows is None else tensor[rows] for tensor in tensors)


def hashed_uniforms(seeds):
    """Each follows from its own seed alone, by the mixing steps of SplitMix64."""
    x = seeds * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return (x & (2**53 - 1)).double() / 2**53


takes_indices = partial(kernelfuzz.target, "sample", options=("indices",))


@takes_indices()
def gathers_its_rows_first(logits, k, p, seed, indices=None):
    return inverse_cdf(*at(indices, logits, k, p), seed)


@takes_indices(options=("indices", "output_seeds", "temperature"))
def filters_each_row_once(logits, k, p, seed, indices=None, output_seeds=None, temperature=None):
    scaled = logits if temperature is None else logits / temperature[:, None]
    (probs,) = at(indices, probabilities(scaled, k, p))
    u = (
        uniforms(seed, logits, len(probs))
        if output_seeds is None
        else hashed_uniforms(output_seeds)
    )
    return invert(probs, u)


# The first has every axis.
CORRECT = (
    *("gathers_its_rows_first", "filters_each_row_once"),
    *("inverse_cdf", "gumbel", "sorted_probabilities", "with_min_p", "with_uniforms"),
)


@takes_indices()
def looks_k_up_by_output(logits, k, p, seed, indices=None):
    logits, p = at(indices, logits, p)
    if k is not None:  # past its end, a kernel would read whatever is there
        k = k[torch.arange(len(logits), device=k.device).clamp(max=len(k) - 1)]
    return inverse_cdf(logits, k, p, seed)


@takes_indices()
def draws_once_for_each_row(logits, k, p, seed, indices=None):
    return next(at(indices, inverse_cdf(logits, k, p, seed)))


@takes_indices()
def launches_a_program_for_each_row(logits, k, p, seed, indices=None):
    tokens = gathers_its_rows_first(logits, k, p, seed, indices)
    out = torch.empty_like(tokens)
    out[: len(logits)] = tokens[: len(logits)]
    return out


@takes_indices(options=("indices", "output_seeds"))
def looks_its_seed_up_by_row(logits, k, p, seed, indices=None, output_seeds=None):
    if output_seeds is not None:
        output_seeds = output_seeds[indices.clamp(max=len(indices) - 1)]
    return filters_each_row_once(logits, k, p, seed, indices, output_seeds)


@kernelfuzz.target("sample", options=("uniforms",))
def lets_a_uniform_of_zero_take_the_first_token(logits, k, p, seed, **given):
    tokens = with_uniforms(logits, k, p, seed, **given)
    return tokens.masked_fill(given["uniforms"] == 0, 0) if given else tokens


@kernelfuzz.target("sample", options=("min_p",))
def halves_min_p(logits, k, p, seed, min_p=None):
    return with_min_p(logits, k, p, seed, None if min_p is None else min_p / 2)


def biased_by_a_hundredth(logits, k, p, seed):
    """Moves up to 0.01 from the better half of the mass to the worse."""
    probs, order = probabilities(logits, k, p).sort(descending=True, stable=True)
    better = probs.cumsum(1) - probs < 0.5
    head = (probs * better).sum(1, keepdim=True)
    shift = 0.01 * (head < 0.99)
    probs = probs * torch.where(better, 1 - shift / head, 1 + shift / (1 - head).clamp(min=0.01))
    rank = invert(probs, uniforms(seed, logits, len(logits)))
    return order.gather(1, rank[:, None])[:, 0]


def never_draws_the_boundary(logits, k, p, seed):
    probs = probabilities(logits, k, p)
    lightest = probs.masked_fill(probs == 0, 2).amin(1, keepdim=True)
    cut = (probs == 0).any(1, keepdim=True) & (lightest < probs.amax(1, keepdim=True))
    return invert(probs * ~(cut & (probs == lightest)), uniforms(seed, logits, len(logits)))


def _coarse_noise(logits, k, p, seed, bits, centre):
    u = uniforms(seed, logits, *logits.shape, dtype=torch.float32)
    u = ((u * 2**bits).floor() + centre).clamp(min=0.01) / 2**bits
    return (masks.reference(logits, k, p).log_softmax(1) - (-u.log()).log()).argmax(1)


def sixteen_bit_noise(logits, k, p, seed):
    return _coarse_noise(logits, k, p, seed, 16, 0)


def inverts_a_16_bit_uniform(logits, k, p, seed):
    u = ((uniforms(seed, logits, len(logits)) * 2**16).floor() + 0.5) / 2**16
    return invert(probabilities(logits, k, p), u)


def eight_bit_noise(logits, k, p, seed):
    return _coarse_noise(logits, k, p, seed, 8, 0.5)


def rows_share_noise(logits, k, p, seed):
    return invert(probabilities(logits, k, p), uniforms(seed, logits, 1).expand(len(logits)))


def noise_repeats_every_256_rows(logits, k, p, seed):
    u = uniforms(seed, logits, 256)[torch.arange(len(logits), device=logits.device) % 256]
    return invert(probabilities(logits, k, p), u)


def adds_the_row_to_the_seed(logits, k, p, seed):
    rows = seed + torch.arange(len(logits), device=logits.device)
    return invert(probabilities(logits, k, p), uniforms(0, logits, 100_003)[rows % 100_003])


def truncates_the_seed(logits, k, p, seed):
    return inverse_cdf(logits, k, p, seed % 2**16)


def skips_the_last_column(logits, k, p, seed):
    probs = probabilities(logits, k, p)
    probs[:, -1] *= probs[:, -1] > 0.5
    return invert(probs, uniforms(seed, logits, len(logits)))


def one_token_too_many(logits, k, p, seed):
    return inverse_cdf(logits, None if k is None else k + 1, p, seed)


def falls_off_the_end(logits, k, p, seed):
    u = uniforms(seed, logits, len(logits))
    return torch.where(u > 0.9999, logits.shape[1], invert(probabilities(logits, k, p), u))


def takes_the_first_token_once_in_a_million(logits, k, p, seed):
    """Its uniforms have 20 bits, and the first sum to reach 0 is that of the first token."""
    u = (uniforms(seed, logits, len(logits)) * 2**20).floor()
    return inverse_cdf(logits, k, p, seed).masked_fill(u == 0, 0)


def greedy_in_small_batches(logits, k, p, seed):
    return logits.argmax(1) if len(logits) < 4 else inverse_cdf(logits, k, p, seed)


@kernelfuzz.target("sample", options=("row_seeds",))
def reads_only_the_first_seed(logits, k, p, seed, row_seeds=None):
    return inverse_cdf(logits, k, p, seed if row_seeds is None else int(row_seeds[:1].sum()))


@kernelfuzz.target("sample", options=("temperature",))
def filters_before_the_temperature(logits, k, p, seed, temperature=None):
    masked = masks.reference(logits, k, p)
    scaled = masked if temperature is None else masked / temperature[:, None]
    return inverse_cdf(scaled, None, None, seed)


@kernelfuzz.target("sample", deterministic=True)
def does_not_repeat(logits, k, p, seed):
    return inverse_cdf(logits, k, p, int(torch.randint(2**31, ())))


FAULTY = {
    "looks_k_up_by_output": ("wrong", "distribution"),
    "draws_once_for_each_row": "distribution",
    "launches_a_program_for_each_row": "invalid",
    "looks_its_seed_up_by_row": "distribution",
    "lets_a_uniform_of_zero_take_the_first_token": "wrong",
    "biased_by_a_hundredth": "distribution",
    "never_draws_the_boundary": "distribution",
    "eight_bit_noise": "distribution",
    "rows_share_noise": "distribution",
    "noise_repeats_every_256_rows": "distribution",
    "adds_the_row_to_the_seed": "distribution",
    "truncates_the_seed": "distribution",
    "skips_the_last_column": "distribution",
    "one_token_too_many": "wrong",
    "falls_off_the_end": "invalid",
    "greedy_in_small_batches": "distribution",
    "reads_only_the_first_seed": "distribution",
    "filters_before_the_temperature": ("wrong", "distribution"),
    "halves_min_p": ("wrong", "distribution"),
    "does_not_repeat": "unstable",
}
