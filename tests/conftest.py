import gc
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from kernelfuzz._cli.main import main
from kernelfuzz._ops import registry

torch.set_num_threads(1)  # the other cores belong to the other tests
gc.freeze()  # so that no collection has to search torch's objects


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs commands in a new folder, in this process, and then forgets what they imported there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    defined = dict(registry.DEFINED)
    yield lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    registry.offer()
    registry.DEFINED.clear()
    registry.DEFINED.update(defined)
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").is_relative_to(tmp_path):
            del sys.modules[name]
