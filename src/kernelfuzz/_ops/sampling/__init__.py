"""Masking logits, and drawing tokens from them."""
