import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("w8a8_gemm")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("w8a8_gemm"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
