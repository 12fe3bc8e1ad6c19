import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("rms_norm")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("rms_norm"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
