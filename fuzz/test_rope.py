import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("rope")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("rope"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
