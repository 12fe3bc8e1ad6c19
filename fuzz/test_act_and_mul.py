import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("act_and_mul")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("act_and_mul"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
