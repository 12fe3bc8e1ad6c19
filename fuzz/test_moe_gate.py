import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("moe_gate")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("moe_gate"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
