"""Families of hostile values."""

import torch


def _normal(shape, generator):
    return torch.randn(shape, generator=generator)


def _spike(shape, generator):
    values = _normal(shape, generator) * 0.01
    values[..., -1] = 50
    return values


FAMILIES = {
    "normal": _normal,
    "small": lambda shape, generator: _normal(shape, generator) * 1e-3,
    "large": lambda shape, generator: _normal(shape, generator) * 40,
    "offset": lambda shape, generator: _normal(shape, generator) + 100,
    "wide": lambda shape, generator: (
        _normal(shape, generator) * (3 * _normal(shape, generator)).exp().clamp(max=5e3)
    ),
    "integers": lambda shape, generator: (_normal(shape, generator) * 2).round(),
    "sparse": lambda shape, generator: (_normal(shape, generator) > 1.5).float(),
    "constant": lambda shape, generator: _normal((), generator).expand(shape).clone(),
    "spike": _spike,
    "tiny": lambda shape, generator: _normal(shape, generator) * 1e-20,
    "huge": lambda shape, generator: _normal(shape, generator) * 1e18,
    "subnormal": lambda shape, generator: _normal(shape, generator) * 1e-38,
}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def drawer(chance, dtype, device="cpu"):
    """Draws each tensor from the case's own family of values, or now and then from another."""
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    families = list(FAMILIES.values())
    usual = chance.choice(families)

    def draw(*shape):
        family = usual if chance.random() < 0.6 else chance.choice(families)
        largest = torch.finfo(dtype).max
        return family(shape, generator).clamp(-largest, largest).to(device, dtype)

    return draw
