"""The sampling verdict without a worker around it, for many quick runs."""

from dataclasses import dataclass

from kernelfuzz._core.errors import Failure
from kernelfuzz.oracles import sample


@dataclass
class Simulation:
    sampler: object
    alpha: float
    contract = sample.SampleContract()
    effort: float = 1
    spent: float = 0

    def call(self, args):
        self.spent += 1 / 64 + args["logits"].numel() / 2**17
        return {"out": self.sampler(**args)}

    def takes(self, args):
        return True


def alarms(sampler, args, alpha, runs, effort=1):
    count = 0
    for run in range(runs):
        try:
            sample.test_distribution(
                {**args, "seed": run * 2**10}, Simulation(sampler, alpha, effort)
            )
        except Failure:
            count += 1
    return count
