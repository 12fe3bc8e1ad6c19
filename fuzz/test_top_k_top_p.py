import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("top_k_top_p")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("top_k_top_p"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
