"""Attention, and the operations on its KV cache."""
