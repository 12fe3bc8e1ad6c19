import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("paged_attention")


@pytest.mark.parametrize(
    "case", kernelfuzz.saved_cases("paged_attention"), ids=lambda path: path.stem
)
def test_corpus(replay, case):
    replay(case)
