import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("window_top_k")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("window_top_k"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
