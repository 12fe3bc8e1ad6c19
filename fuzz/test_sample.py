import pytest

import kernelfuzz


@pytest.mark.parametrize("target", ["bundled", "bundled.invariant"])
def test_fuzz(fuzz, target):
    fuzz("sample", target)


@pytest.mark.parametrize("case", kernelfuzz.saved_cases("sample"), ids=lambda path: path.stem)
def test_corpus(replay, case):
    replay(case)
