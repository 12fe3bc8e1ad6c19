import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("cache_write")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("cache_write"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
