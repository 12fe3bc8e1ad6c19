"""Which kind of GPU a device is. ROCm's torch calls its GPUs "cuda" too."""

import torch


def architecture(device: str | torch.device) -> str:
    """As the vendor's compiler names it: "sm_90" or "gfx942"."""
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(card.gcnArchName).partition(":")[0]
    return f"sm_{card.major}{card.minor}"
