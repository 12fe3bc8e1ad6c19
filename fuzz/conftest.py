import itertools
import math
import os
from dataclasses import replace

import pytest

from kernelfuzz._engine.search.budget import BUDGETS

# More workers only queue for the card, and each holds a context and its largest case there.
# These take the bundled operations in two rounds, where 12 would leave a third to a few of them.
WORKERS_PER_GPU = 14
# What the searches of one worker share, with their compiling. The replays come on top.
SEARCH_SECONDS = 140
# For each of several. In two rounds, no worker is idle to take the replays meanwhile.
LONGEST_SEARCH_SECONDS = 50


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    import torch

    cores = len(os.sched_getaffinity(0))
    return min(cores, WORKERS_PER_GPU * torch.cuda.device_count()) or cores


def pytest_configure(config):
    config.option.maxschedchunk = 1


def pytest_collection_modifyitems(config, items):
    """A worker holds two tests at a time, so a short one follows each of the long ones."""
    long = [item for item in items if item.name.startswith("test_fuzz")]
    short = [item for item in items if item not in long]
    items[:] = [item for pair in itertools.zip_longest(long, short) for item in pair if item]
    if long and not config.option.fuzz_budget:
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        rounds, usual = math.ceil(len(long) / workers), BUDGETS["default"]
        longest = usual.wall_seconds if rounds == 1 else LONGEST_SEARCH_SECONDS
        BUDGETS["default"] = replace(usual, wall_seconds=min(SEARCH_SECONDS / rounds, longest))
