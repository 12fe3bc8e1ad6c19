import pytest

import kernelfuzz


@pytest.mark.parametrize("target", ["bundled", "bundled.invariant"])
def test_fuzz(fuzz, target):
    fuzz("top_k_top_p", target)


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("top_k_top_p"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
