"""The targets of the quantiser, the norm, the activations and RoPE."""
