import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("paged_mqa_logits")


@pytest.mark.parametrize(
    "case", kernelfuzz.saved_cases("paged_mqa_logits"), ids=lambda path: path.stem
)
def test_corpus(replay, case):
    replay(case)
