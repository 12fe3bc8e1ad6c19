import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("mqa_logits")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("mqa_logits"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
