import pytest

import kernelfuzz


def test_fuzz(fuzz):
    fuzz("moe_experts")


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("moe_experts"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
