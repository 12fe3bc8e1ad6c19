import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("moe_align")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("moe_align"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
