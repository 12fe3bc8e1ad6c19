import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("gated_delta")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("gated_delta"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
