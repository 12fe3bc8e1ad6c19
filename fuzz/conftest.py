import os

import pytest

# More workers only queue for the card, and each holds a context and its largest case there.
WORKERS_PER_GPU = 12


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    import torch

    cores = len(os.sched_getaffinity(0))
    return min(cores, WORKERS_PER_GPU * torch.cuda.device_count()) or cores
