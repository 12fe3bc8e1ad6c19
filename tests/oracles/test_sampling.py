"""Which tokens a sampler may draw."""

import torch

from kernelfuzz.oracles import sample


def test_logits_that_a_temperature_merges_may_tie():
    close = torch.tensor(-7.5) + 2**-21 * torch.arange(8)
    merged = int(((close / 1.5).diff() == 0).nonzero()[0])
    logits = torch.tensor([[0, close[merged + 1], close[merged], -7.501]])
    args = {"logits": logits, "k": torch.tensor([2]), "p": None}
    contract = sample.SampleContract(ranks="logits")
    assert sample.support(args, contract).allowed.tolist() == [[True, True, False, False]]
    args["temperature"] = torch.tensor([1.5])
    assert sample.support(args, contract).allowed.tolist() == [[True, True, True, False]]
