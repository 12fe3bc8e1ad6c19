import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("tuned_lookup")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("tuned_lookup"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
