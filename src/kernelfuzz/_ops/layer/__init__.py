"""The steps of a layer that treat each token alone: quantisers, norms, activations and RoPE."""
