import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("sparse_mla")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("sparse_mla"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
