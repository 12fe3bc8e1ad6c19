"""A small kernel library. It knows nothing of kernelfuzz."""
