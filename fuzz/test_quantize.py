import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("quantize")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("quantize"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
