import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("block_gemm")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("block_gemm"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
