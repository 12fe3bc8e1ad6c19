import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("gemm")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("gemm"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
