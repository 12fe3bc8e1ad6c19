"""Runs targets, finds faults and shrinks them. It names no operation."""
