"""The adapters against whole installs of their libraries, in tox's optional environments.

pytest collects this file only when it is named. A library's faults are not what it looks for.
"""

import itertools
from importlib.util import find_spec

import pytest

from kernelfuzz._core.errors import SetupError
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import NAMES

from helpers import DEVICE, small_specs, specs, worker

TARGETS = [
    (op, name) for op in NAMES for name in adapters(op) if not name.startswith(("bundled", "torch"))
]
REMOVED_UPSTREAM = {"vllm.random"}
IMPORT_THE_DRIVER = {"vllm.flash_attn2", "vllm.flash_attn3", "vllm.flashmla"}
NEWER_THAN_SGLANGS_PIN = {"flashinfer.mamba.causal_conv1d"}  # it installs FlashInfer 0.7.2


@pytest.mark.parametrize(("op", "name"), TARGETS)
def test_a_target_runs_or_says_why_not(op, name):
    adapter = adapters(op)[name]
    reason = adapter.why_unavailable(DEVICE)
    if reason and ("is not installed" in reason or name in IMPORT_THE_DRIVER):
        pytest.skip(reason)
    if adapter.needs.partition(":")[0] in NEWER_THAN_SGLANGS_PIN and find_spec("sglang"):
        pytest.skip("the flashinfer environment tries it")
    if name not in REMOVED_UPSTREAM:
        assert adapter.import_library() is None
    try:
        with worker(op, name, DEVICE) as running:
            draw = small_specs if DEVICE == "cpu" else specs  # the interpreter would take minutes
            cases = itertools.islice(draw(op, running.contract), 8)
            outcomes = [running.run(case) for case in cases]
    except SetupError as error:
        if DEVICE != "cpu" and not reason and name not in REMOVED_UPSTREAM:
            raise
        pytest.skip(str(error))
    judged = [outcome for outcome in outcomes if not outcome.skipped]
    assert judged
    assert not [o.fault.message for o in judged if o.fault and o.fault.kind == "error"]
