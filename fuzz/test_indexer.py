import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("indexer")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("indexer"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
