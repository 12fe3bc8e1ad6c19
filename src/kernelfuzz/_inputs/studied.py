"""Rows on which a sampler's fault shows in the fewest draws, by the kind of fault."""

from collections.abc import Sequence

from hypothesis import strategies as st

from kernelfuzz._inputs.filters import FilteredRow
from kernelfuzz._inputs.rows import FAINT_BITS, SEEDS, Row

# Widths. Narrow rows give the most draws for their time; the others take a block several passes,
# the last of them ragged, and give the most noise that is drawn for each token.
NARROW, MODEST, RAGGED = (9, 10, 11, 12), (16, 50, 100, 257, 1000), (4097, 4099, 4200)
# An accident may need a row whose sum rounds a certain way, so a narrow study has many rows. Its
# copies double, and this many come near to the largest batch.
UNLIKE_ROWS = 31


def _rows(
    bases: Sequence[str],
    orders: Sequence[str],
    temperatures: Sequence[float] = (1, 1, 2),
    edits: tuple[str, ...] = (),
) -> st.SearchStrategy[Row]:
    return st.builds(
        Row,
        base=st.sampled_from(bases),
        temperature=st.sampled_from(temperatures),
        offset=st.just(0),
        edits=st.just(edits),
        order=st.sampled_from(orders),
        seed=SEEDS,
    )


# For a bias: no token is sure, the last survivor is heavy, and the outer columns often have mass.
DECISIVE = _rows(
    (
        "normal",
        "uniform",
        "language model",
        "long thin tail",
        "all equal",
        "few leaders",
        "few leaders",
    ),
    ("descending", "shuffled", "winners at the ends", "winners at the ends"),
)
# For a rare accident, such as a uniform of 0 or 1: wherever the draw lands then, it is forbidden.
TRAPPED = _rows(("normal", "uniform"), ("losers at the ends",), edits=("few are left",))
# For an absolute error in each probability, which adds up over tokens that all matter.
FLAT = _rows(("uniform", "all equal"), ("shuffled",))


def faint_bits(noise_bits: int) -> int:
    """Noise of n bits starves most plainly the tokens of 2^-(n + 2).

    This aims at fp32's 24 if the contract promises clearly more, and else at 16.
    """
    return 26 if noise_bits >= 30 else 18


def faint(noise_bits: int) -> st.SearchStrategy[Row]:
    return _rows(("faint tail",), ("shuffled",), (FAINT_BITS / faint_bits(noise_bits),))


def filtered(rows: st.SearchStrategy[Row]) -> st.SearchStrategy[FilteredRow]:
    return st.builds(
        FilteredRow,
        rows,
        st.sampled_from(("few", "few", "usual", "V", "V")),
        st.sampled_from(("inside a token", "usual", "1")),
    )
