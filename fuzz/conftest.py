import functools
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


def _kept_together(collection):
    """The file of each test that stays with its operation's search."""
    files = {}
    for file, group in itertools.groupby(collection, lambda test: test.partition("::")[0]):
        tests = list(group)
        if any("::test_fuzz" in test for test in tests):
            # Each replay of a sampler is a long distribution test, so those are spread. Two stay
            # with the search, or else xdist could hand its worker a second search at once.
            files |= dict.fromkeys(tests[:3] if file.endswith("sample.py") else tests, file)
    return files


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """On one worker, an operation's replays share a process and what its search has compiled."""
    from xdist.scheduler import LoadFileScheduling

    class ByOperation(LoadFileScheduling):
        @functools.cached_property
        def _files(self):
            return _kept_together(self.collection)

        def _split_scope(self, nodeid):
            return self._files.get(nodeid, nodeid)

        def remove_node(self, node):
            """xdist would give the test that killed this worker to the next one, and so on."""
            units = self.assigned_work[node]
            left = [(unit, test) for unit in units.values() for test in unit if not unit[test]]
            if not left:
                return super().remove_node(node)
            unit, crashed = left[0]
            unit[crashed] = True
            # Older releases of xdist would hand out finished units too, and wait for them.
            self.assigned_work[node] = {k: one for k, one in units.items() if not all(one.values())}
            super().remove_node(node)
            return crashed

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
