"""Reads the target as it runs: its lines, and the sizes that it compares."""
