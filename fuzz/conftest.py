import itertools
import math
import os
from dataclasses import replace

import pytest

from kernelfuzz._engine.search.budget import BUDGETS

# More workers only queue for the card, and each holds a context and its largest case there.
WORKERS_PER_GPU = 16
# What the searches of one worker share, with their compiling. The replays come on top.
SEARCH_SECONDS = 140
LONGEST_SEARCH_SECONDS = 50  # for each of several, since compiling makes a GPU's replays long


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    cores = len(os.sched_getaffinity(0))
    if cores <= WORKERS_PER_GPU:  # no worker starts until this has imported torch
        return cores
    import torch

    return min(cores, WORKERS_PER_GPU * torch.cuda.device_count()) or cores


def pytest_configure(config):
    config.option.maxschedchunk = 1


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """On one worker, an operation's replays share a process and what its search has compiled."""
    from xdist.scheduler import LoadFileScheduling

    class ByOperation(LoadFileScheduling):
        def _split_scope(self, nodeid):
            # Each replay of a sampler is a long distribution test, so those are spread. Two stay
            # with the search, or else xdist could hand its worker a second search at once.
            file = super()._split_scope(nodeid)
            first = [one for one in self.collection if one.startswith(f"{file}::")][:3]
            return nodeid if file.endswith("sample.py") and nodeid not in first else file

    options = config.option
    is_plain = options.numprocesses and options.dist == "load" and options.fuzz_shards == 1
    return ByOperation(config, log) if is_plain else None


def pytest_collection_modifyitems(config, items):
    long = [item for item in items if item.name.startswith("test_fuzz")]
    if config.option.fuzz_shards > 1:  # a worker holds two tests, of which one should be short
        short = [item for item in items if item not in long]
        items[:] = [item for pair in itertools.zip_longest(long, short) for item in pair if item]
    if long and not config.option.fuzz_budget:
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        rounds, usual = math.ceil(len(long) / workers), BUDGETS["default"]
        longest = usual.wall_seconds if rounds == 1 else LONGEST_SEARCH_SECONDS
        BUDGETS["default"] = replace(usual, wall_seconds=min(SEARCH_SECONDS / rounds, longest))
