import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("sample")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("sample"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
