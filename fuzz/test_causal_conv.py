import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("causal_conv")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("causal_conv"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
