import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("mla_decode")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("mla_decode"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
