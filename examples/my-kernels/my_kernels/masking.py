import torch


def top_k_top_p(logits, k, p):
    """Every token that equals a survivor survives."""
    ranked = logits.sort(descending=True).values
    if k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, k[:, None].long() - 1), -torch.inf)
    if p is not None:
        probs = ranked.double().softmax(1)
        gone = (probs.cumsum(1) - probs >= p[:, None]) & (p[:, None] < 1)
        gone[:, 0] = False
        ranked = ranked.masked_fill(gone, -torch.inf)
    cutoff = ranked.masked_fill(ranked.isneginf(), torch.inf).amin(1, keepdim=True)
    return logits.masked_fill(logits < cutoff, -torch.inf)
