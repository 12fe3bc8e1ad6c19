"""Python imports this in each process that a test starts, as this folder is on its path."""

import gc

gc.set_threshold(100_000)  # collecting takes a third of the time to import torch
