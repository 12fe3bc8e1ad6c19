"""Derives the error bound of each element from a reference, as it is written."""
