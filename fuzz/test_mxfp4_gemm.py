import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("mxfp4_gemm")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("mxfp4_gemm"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
