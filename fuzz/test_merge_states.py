import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("merge_states")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("merge_states"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
