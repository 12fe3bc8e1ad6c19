import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("speculative_sample")


@pytest.mark.parametrize(
    "case", kernelfuzz.saved_cases("speculative_sample"), ids=lambda path: path.stem
)
def test_corpus(replay, case):
    replay(case)
